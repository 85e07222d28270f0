#ifndef CAFFE_SOLVER_TRANSACTION_HPP_
#define CAFFE_SOLVER_TRANSACTION_HPP_

#include <mutex>

#include "caffe/net.hpp"

namespace caffe {

template <typename Dtype>
class Solver;

/// One step. Unless Commit succeeds, the net is left as it was found. All that
/// a snapshot holds changes under the mutex, so any thread may take one.
template <typename Dtype>
class Transaction {
 public:
  Transaction(Net<Dtype>* net, std::mutex* mutex);
  ~Transaction();
  Transaction(const Transaction&) = delete;

  /// Refuses a loss that is not finite, or else applies the solver's update.
  void Commit(Solver<Dtype>* solver, Dtype loss);

 private:
  Net<Dtype>* net_;
  std::mutex* mutex_;
};

/// Refuses if a gradient or a statistic has diverged. `flags` is scratch.
template <typename Dtype>
void CheckNotDiverged(Net<Dtype>& net, Blob<int>* flags);

}  // namespace caffe

#endif  // CAFFE_SOLVER_TRANSACTION_HPP_
