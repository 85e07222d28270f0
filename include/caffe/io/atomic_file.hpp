#ifndef CAFFE_IO_ATOMIC_FILE_HPP_
#define CAFFE_IO_ATOMIC_FILE_HPP_

#include <string>

namespace caffe {

/// A file that takes its name only once it is whole and on the disk.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& name);
  /// Removes what was written, unless it was committed.
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;

  int descriptor() const { return descriptor_; }
  const std::string& temporary_name() const { return temporary_; }
  /// Throws, with the cause in errno, if a write did not succeed.
  void Check(bool succeeded) const;
  void Commit();

 private:
  std::string target_, temporary_;
  int descriptor_ = -1;
};

}  // namespace caffe

#endif  // CAFFE_IO_ATOMIC_FILE_HPP_
