#ifndef CAFFE_IO_ATOMIC_FOLDER_HPP_
#define CAFFE_IO_ATOMIC_FOLDER_HPP_

#include <string>

namespace caffe {

/// The folder of a new database, which takes its name only once it is whole.
class AtomicFolder {
 public:
  /// Refuses a name that is taken.
  explicit AtomicFolder(const std::string& name);
  /// Removes what was written, unless it was committed.
  ~AtomicFolder();
  AtomicFolder(const AtomicFolder&) = delete;

  /// Where to make the database.
  const std::string& temporary_name() const { return temporary_; }
  void Commit();

 private:
  void RemoveTemporary() const;

  std::string target_, temporary_;
};

}  // namespace caffe

#endif  // CAFFE_IO_ATOMIC_FOLDER_HPP_
