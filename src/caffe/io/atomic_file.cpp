#include "caffe/io/atomic_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "caffe/system/error.hpp"

namespace caffe {

AtomicFile::AtomicFile(const std::string& name)
    : target_(name), temporary_(name) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  // A rename would replace a link, a pipe or /dev/null with a plain file.
  if (!fs::is_other(fs::status(name, ignored))) {
    if (fs::exists(name, ignored)) target_ = fs::canonical(name);
    // A fixed name, so that the next try reuses what a kill left behind.
    const fs::path target = target_;
    temporary_ =
        target.parent_path() / ("." + target.filename().string() + ".partial");
  }
  descriptor_ =
      open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  Check(descriptor_ >= 0);
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (temporary_ != target_) unlink(temporary_.c_str());
}

void AtomicFile::Check(bool succeeded) const {
  const int cause = errno;
  REFUSE_IF(!succeeded) << "Cannot write " << target_ << ": "
                        << std::strerror(cause)
                        << ". Earlier files are unchanged. Make sure that the "
                        << "folder exists, is writable and has room.";
}

void AtomicFile::Commit() {
  if (temporary_ == target_) return;
  Check(fsync(descriptor_) == 0 &&
        rename(temporary_.c_str(), target_.c_str()) == 0);
  temporary_ = target_;
}

}  // namespace caffe
