#include "caffe/solver/snapshot_claim.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <filesystem>

#include "caffe/system/error.hpp"

namespace caffe {

SnapshotClaim::SnapshotClaim(const SolverParameter& param) {
  if (!param.snapshot() && !param.snapshot_after_train()) return;
  std::filesystem::path path = param.snapshot_prefix();
  path_ = path.replace_filename("." + path.filename().string() + ".training");
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  // Some cluster file systems have no locks, and must still train.
  const bool taken =
      flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  if (taken) close(descriptor_);
  REFUSE_IF(taken) << "Another process is training onto the snapshots '"
                   << param.snapshot_prefix() << "'. Give each its own "
                   << "snapshot_prefix or, to train as one, use mpirun.";
}

SnapshotClaim::~SnapshotClaim() {
  if (descriptor_ < 0) return;
  unlink(path_.c_str());
  close(descriptor_);
}

}  // namespace caffe
