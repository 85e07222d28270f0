#ifndef CAFFE_IO_HDF5_FILE_HPP_
#define CAFFE_IO_HDF5_FILE_HPP_

#include <hdf5.h>

#include <memory>
#include <string>

#include "caffe/io/atomic_file.hpp"

namespace caffe {

bool IsHdf5(const std::string& name);

/// An HDF5 file that closes, with all that is open in it, when a check throws.
class Hdf5File {
 public:
  static Hdf5File Open(const std::string& name);
  /// Refuses if the disk lacks room for that many bytes and groups or arrays.
  static Hdf5File Create(const std::string& name, size_t bytes, size_t objects);
  ~Hdf5File();
  Hdf5File(const Hdf5File&) = delete;

  hid_t id() const { return id_; }
  /// Closes a created file and gives it its name.
  void Commit();

 private:
  Hdf5File(hid_t id, std::unique_ptr<AtomicFile> output)
      : id_(id), output_(std::move(output)) {}

  hid_t id_;
  std::unique_ptr<AtomicFile> output_;
};

}  // namespace caffe

#endif  // CAFFE_IO_HDF5_FILE_HPP_
