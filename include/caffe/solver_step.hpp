#ifndef CAFFE_SOLVER_STEP_HPP_
#define CAFFE_SOLVER_STEP_HPP_

#include "caffe/proto/caffe.pb.h"
#include "caffe/step.hpp"

namespace caffe {

/// The solver's random_seed. Without one, it comes from Caffe's generator, or
/// is 0 if there are several ranks, which must agree.
uint64_t RunSeed(const SolverParameter& param);

/// The step that a solver's nets are set up with.
Step FirstStep(const SolverParameter& param, uint64_t seed);

}  // namespace caffe

#endif  // CAFFE_SOLVER_STEP_HPP_
