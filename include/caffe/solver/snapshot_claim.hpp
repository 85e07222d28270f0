#ifndef CAFFE_SOLVER_SNAPSHOT_CLAIM_HPP_
#define CAFFE_SOLVER_SNAPSHOT_CLAIM_HPP_

#include <filesystem>
#include <memory>

#include "caffe/proto/caffe.pb.h"

namespace caffe {

/// While it lives, no other process trains onto the solver's snapshots, and no
/// command of the toolkit writes to the run that holds them.
class SnapshotClaim {
 public:
  /// Null unless the solver `writes` snapshots. `held` is its earlier claim, if
  /// that still lives.
  static std::shared_ptr<void> Take(const SolverParameter& param, bool writes,
                                    std::weak_ptr<void>* held);
  ~SnapshotClaim();

 private:
  std::filesystem::path path_;
  int file_ = -1, run_ = -1;
};

}  // namespace caffe

#endif  // CAFFE_SOLVER_SNAPSHOT_CLAIM_HPP_
