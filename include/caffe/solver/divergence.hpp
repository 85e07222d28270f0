#ifndef CAFFE_SOLVER_DIVERGENCE_HPP_
#define CAFFE_SOLVER_DIVERGENCE_HPP_

#include "caffe/net.hpp"

namespace caffe {

/// Looks for a gradient or a BatchNorm statistic that is NaN or huge.
template <typename Dtype>
class DivergenceCheck {
 public:
  /// Starts early, so that the answer comes with the step's other LateResults.
  void Start(Net<Dtype>& net);
  void Cancel() { started_ = false; }

  /// Throws Diverged if there is one. It starts first, unless it has already.
  void Finish(Net<Dtype>& net);

 private:
  Blob<int> flags_;
  bool started_ = false;
  int last_unbounded_ = -1;
};

}  // namespace caffe

#endif  // CAFFE_SOLVER_DIVERGENCE_HPP_
