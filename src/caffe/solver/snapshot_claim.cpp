#include "caffe/solver/snapshot_claim.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <filesystem>

#include "caffe/system/error.hpp"

namespace caffe {

/// Some cluster file systems have no locks, and must still train.
static bool IsTaken(int descriptor, int kind) {
  return flock(descriptor, kind | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

std::shared_ptr<void> SnapshotClaim::Take(const SolverParameter& param,
                                          bool writes,
                                          std::weak_ptr<void>* held) {
  if (!writes || !held->expired()) return held->lock();
  const auto claim = std::make_shared<SnapshotClaim>();
  const auto prefix = std::filesystem::absolute(
      "./" / std::filesystem::path(param.snapshot_prefix()));
  const auto folder = prefix.parent_path(), run = folder / "..";
  // The toolkit locks a run's folder itself (python/centerloss/files.py).
  if (std::error_code unknown; exists(run / "run.json", unknown)) {
    claim->run_ = open(run.c_str(), O_RDONLY | O_CLOEXEC);
    REFUSE_IF(IsTaken(claim->run_, LOCK_SH))
        << "Another process is writing to the run that holds '"
        << param.snapshot_prefix() << "'. Wait for it to finish.";
  }
  const auto path = folder / ("." + prefix.filename().string() + ".training");
  claim->file_ = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  REFUSE_IF(IsTaken(claim->file_, LOCK_EX))
      << "Another process is training onto the snapshots '"
      << param.snapshot_prefix() << "'. Give each its own "
      << "snapshot_prefix or, to train as one, use mpirun.";
  claim->path_ = path;
  *held = claim;
  return claim;
}

SnapshotClaim::~SnapshotClaim() {
  if (!path_.empty()) unlink(path_.c_str());
  for (const int descriptor : {file_, run_}) {
    if (descriptor >= 0) close(descriptor);
  }
}

}  // namespace caffe
