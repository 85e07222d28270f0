#include "caffe/io/lmdb_reader.hpp"

#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <boost/weak_ptr.hpp>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <tuple>

#include "caffe/system/forked_child.hpp"
#include "caffe/util/db_lmdb.hpp"

namespace caffe {
namespace {

/// The lock lists process ids, which clash across containers and machines. So
/// it is left out where nothing can change, as in a data set of the toolkit's.
bool NeverChanges(const string& folder, const struct stat& data) {
  struct statvfs disk;
  return !(data.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) ||
         (statvfs(folder.c_str(), &disk) == 0 && disk.f_flag & ST_RDONLY) ||
         std::filesystem::exists(folder + "/dataset.json");
}

shared_ptr<MDB_env> Open(const string& folder, const struct stat& data) {
  MDB_env* raw;
  db::MDB_CHECK(mdb_env_create(&raw));
  const shared_ptr<MDB_env> env(raw, [here = MadeHere()](MDB_env* doomed) {
    if (here) mdb_env_close(doomed);
  });
  // Writers often ask for a terabyte of addresses, which `ulimit -v` refuses.
  const bool locks = !NeverChanges(folder, data);
  const size_t room_to_grow = locks ? data.st_size + (64 << 20) : 0;
  db::MDB_CHECK(mdb_env_set_mapsize(raw, data.st_size + room_to_grow + 1));
  int status =
      mdb_env_open(raw, folder.c_str(),
                   MDB_RDONLY | MDB_NOTLS | (locks ? 0 : MDB_NOLOCK), 0664);
  if (status == MDB_SUCCESS && locks) {
    mdb_reader_check(raw, nullptr);  // Frees the slots of killed readers.
    MDB_txn* probe;
    status = mdb_txn_begin(raw, nullptr, MDB_RDONLY, &probe);
    if (status == MDB_SUCCESS) mdb_txn_abort(probe);
  }
  const bool readable = access((folder + "/data.mdb").c_str(), R_OK) == 0;
  REFUSE_IF(locks && readable &&
            (status == EACCES || status == EAGAIN || status == ENOLCK ||
             status == MDB_READERS_FULL))
      << "Cannot take the lock of the LMDB '" << folder << "' ("
      << mdb_strerror(status)
      << "), without which a writer could change what is being read. If it is "
      << "finished, have its owner run `chmod a-w` on its data.mdb, which then "
      << "needs no lock. Or read a copy.";
  REFUSE_IF(status != MDB_SUCCESS)
      << "Cannot open the LMDB '" << folder << "': " << mdb_strerror(status)
      << ". Copy or convert it again.";

  // LMDB maps the file, so reading past a cut would be a bus error.
  MDB_envinfo info;
  MDB_stat pages;
  db::MDB_CHECK(mdb_env_info(raw, &info));
  db::MDB_CHECK(mdb_env_stat(raw, &pages));
  REFUSE_IF(std::filesystem::file_size(folder + "/data.mdb") / pages.ms_psize <=
            info.me_last_pgno)
      << "The LMDB '" << folder << "' is cut off. Copy or convert it again.";
  return env;
}

}  // namespace

shared_ptr<MDB_env> OpenLmdbReader(const string& folder) {
  struct stat data;
  REFUSE_IF(stat((folder + "/data.mdb").c_str(), &data) != 0)
      << "Cannot open the LMDB '" << folder << "': " << std::strerror(errno)
      << ". Name the folder that holds data.mdb; a relative path starts at the "
      << "working directory.";
  // A process must open an LMDB only once, or it wipes its own table of
  // readers.
  static std::mutex mutex;
  static std::map<std::tuple<pid_t, dev_t, ino_t>, boost::weak_ptr<MDB_env>>
      opened;
  const std::lock_guard lock(mutex);
  auto& known = opened[{getpid(), data.st_dev, data.st_ino}];
  shared_ptr<MDB_env> env = known.lock();
  if (!env) known = env = Open(folder, data);
  return env;
}

}  // namespace caffe
