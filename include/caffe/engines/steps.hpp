// Where Caffe's Net and SGDSolver hand work to the engines.

#ifndef CAFFE_ENGINES_STEPS_HPP_
#define CAFFE_ENGINES_STEPS_HPP_

#include "caffe/net.hpp"
#include "caffe/sgd_solvers.hpp"

namespace caffe::engines {

/// If a BatchNorm at layer `first` has an in-place Scale and perhaps a ReLU
/// after it, none past `last`, runs them in one pass. Returns the layers run.
int ForwardFused(Net<float>& net, int first, int last);
inline int ForwardFused(Net<double>&, int, int) { return 0; }

/// The same for the backward pass, from layer `last` down to `first` at most.
int BackwardFused(Net<float>& net, int first, int last);
inline int BackwardFused(Net<double>&, int, int) { return 0; }

/// Does all of plain SGD's update after clipping, in one pass over each
/// parameter. Returns false, having done nothing, for any other solver.
bool UpdateFused(SGDSolver<float>& solver, float rate);
inline bool UpdateFused(SGDSolver<double>&, double) { return false; }

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_STEPS_HPP_
