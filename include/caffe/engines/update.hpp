#ifndef CAFFE_ENGINES_UPDATE_HPP_
#define CAFFE_ENGINES_UPDATE_HPP_

#include "caffe/sgd_solvers.hpp"

namespace caffe::engines {

/// Does all of plain SGD's update after clipping, in one pass over each
/// parameter. Returns false, having done nothing, for any other solver.
bool UpdateFused(SGDSolver<float>& solver, float rate);
inline bool UpdateFused(SGDSolver<double>&, double) { return false; }

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_UPDATE_HPP_
