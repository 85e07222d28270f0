#ifndef CAFFE_SOLVER_SETTINGS_HPP_
#define CAFFE_SOLVER_SETTINGS_HPP_

#include "caffe/proto/caffe.pb.h"
#include "caffe/step.hpp"

// What follows from a solver's settings for each of its steps.
namespace caffe {

/// The step that a solver's nets are set up with. Without a random_seed, its
/// seed comes from Caffe's generator, or is 0 if several ranks must agree.
Step FirstStep(const SolverParameter& param);

/// Takes a snapshot's seed, if this run has none of its own.
void ResumeSeed(uint64_t seed, Step* step);

/// Refuses a schedule that gives no rate. A solver that never steps needs none.
void CheckSchedule(const SolverParameter& param);

/// The factors of base_lr that the warm-up and the cosine policy give.
double WarmUp(const SolverParameter& param, int iteration);
double Cosine(const SolverParameter& param, int iteration);

}  // namespace caffe

#endif  // CAFFE_SOLVER_SETTINGS_HPP_
