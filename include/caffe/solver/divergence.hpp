#ifndef CAFFE_SOLVER_DIVERGENCE_HPP_
#define CAFFE_SOLVER_DIVERGENCE_HPP_

#include "caffe/net.hpp"

namespace caffe {

/// Throws Diverged if a gradient or a BatchNorm statistic is NaN or huge.
/// `flags` is scratch.
template <typename Dtype>
void CheckNotDiverged(Net<Dtype>& net, Blob<int>* flags);

}  // namespace caffe

#endif  // CAFFE_SOLVER_DIVERGENCE_HPP_
