#ifndef CAFFE_SOLVER_SNAPSHOT_CLAIM_HPP_
#define CAFFE_SOLVER_SNAPSHOT_CLAIM_HPP_

#include <string>

#include "caffe/proto/caffe.pb.h"

namespace caffe {

/// While it lives, no other solver may train onto the same snapshots, whatever
/// launcher started them both. A kill ends the claim.
class SnapshotClaim {
 public:
  explicit SnapshotClaim(const SolverParameter& param);
  SnapshotClaim(const SnapshotClaim&) = delete;
  ~SnapshotClaim();

 private:
  std::string path_;
  int descriptor_ = -1;
};

}  // namespace caffe

#endif  // CAFFE_SOLVER_SNAPSHOT_CLAIM_HPP_
