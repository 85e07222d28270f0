#include "caffe/io/atomic_folder.hpp"

#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "caffe/system/error.hpp"

namespace caffe {

AtomicFolder::AtomicFolder(const std::string& name) {
  std::filesystem::path target = name;
  if (!target.has_filename()) target = target.parent_path();
  REFUSE_IF(access(target.c_str(), F_OK) == 0)
      << "'" << name << "' already exists. Remove it, or choose another name.";
  target_ = target;
  // A fixed name, so that the next try clears what a kill left behind.
  temporary_ =
      target.parent_path() / ("." + target.filename().string() + ".partial");
  RemoveTemporary();
}

AtomicFolder::~AtomicFolder() { RemoveTemporary(); }

void AtomicFolder::RemoveTemporary() const {
  for (const char* part : {"/data.mdb", "/lock.mdb", ""}) {
    std::remove((temporary_ + part).c_str());
  }
}

void AtomicFolder::Commit() {
  REFUSE_IF(std::rename(temporary_.c_str(), target_.c_str()) != 0)
      << "Cannot write '" << target_ << "': " << std::strerror(errno) << ".";
}

}  // namespace caffe
