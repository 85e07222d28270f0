#ifndef CAFFE_ENGINE_UPDATE_HPP_
#define CAFFE_ENGINE_UPDATE_HPP_

#include "caffe/sgd_solvers.hpp"

namespace caffe::engine {

/// Does all of plain SGD's update after clipping, in one pass over each
/// parameter. Returns false, having done nothing, for any other solver.
bool UpdateFused(SGDSolver<float>& solver, float rate);
inline bool UpdateFused(SGDSolver<double>&, double) { return false; }

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_UPDATE_HPP_
