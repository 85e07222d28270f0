#include "caffe/io/hdf5_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <utility>

#include "caffe/io/input_checks.hpp"
#include "caffe/system/error.hpp"

namespace caffe {

// Our message replaces the stack that HDF5 would print.
static void SilenceHdf5() { H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr); }

/// Whether the file system has locks. Refuses a file that a writer holds.
static bool CanLock(const std::string& name) {
  const int file = open(name.c_str(), O_RDONLY | O_CLOEXEC);
  const int error = flock(file, LOCK_SH | LOCK_NB) == 0 ? 0 : errno;
  close(file);
  REFUSE_IF(error == EWOULDBLOCK)
      << name << " is locked by a program that has it open for writing. Close "
      << "it there, or wait until that program has finished.";
  return !error;
}

static hid_t OpenOrCreate(const std::string& name, bool create) {
  SilenceHdf5();
  // A new file needs no lock, because it has a temporary name.
  const bool locks = !create && CanLock(name);
  const hid_t access = H5Pcreate(H5P_FILE_ACCESS);
  H5Pset_file_locking(access, locks, true);
  H5Pset_fclose_degree(access, H5F_CLOSE_STRONG);
  const hid_t id =
      create ? H5Fcreate(name.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access)
             : H5Fopen(name.c_str(), H5F_ACC_RDONLY, access);
  H5Pclose(access);
  return id;
}

bool IsHdf5(const std::string& name) {
  SilenceHdf5();
  return H5Fis_hdf5(name.c_str()) > 0;
}

Hdf5File Hdf5File::Open(const std::string& name) {
  CheckReadable(name);
  const hid_t id = OpenOrCreate(name, false);
  REFUSE_IF(id < 0) << name << " is cut off or is not an HDF5 file. Copy it "
                    << "again, or use an earlier snapshot.";
  return Hdf5File(id, nullptr);
}

Hdf5File Hdf5File::Create(const std::string& name, size_t bytes,
                          size_t objects) {
  auto output = std::make_unique<AtomicFile>(name);
  // HDF5 cannot close a file on a full disk and crashes at exit, so ask first.
  constexpr size_t kBytesPerObject = 2048;
  errno = posix_fallocate(output->descriptor(), 0,
                          bytes + (objects + 4) * kBytesPerObject);
  output->Check(errno != ENOSPC && errno != EDQUOT && errno != EFBIG);
  const hid_t id = OpenOrCreate(output->temporary_name(), true);
  output->Check(id >= 0);
  return Hdf5File(id, std::move(output));
}

Hdf5File::~Hdf5File() {
  if (id_ >= 0) H5Fclose(id_);
}

void Hdf5File::Commit() {
  output_->Check(H5Fclose(std::exchange(id_, -1)) >= 0);
  output_->Commit();
}

}  // namespace caffe
