#ifndef CAFFE_IO_LMDB_READER_HPP_
#define CAFFE_IO_LMDB_READER_HPP_

#include <lmdb.h>

#include <boost/shared_ptr.hpp>
#include <string>

namespace caffe {

/// Opens an LMDB for reading, with the lock that keeps a writer off the pages
/// being read. Refuses one that is missing or cut off, or cannot be locked.
boost::shared_ptr<MDB_env> OpenLmdbReader(const std::string& folder);

}  // namespace caffe

#endif  // CAFFE_IO_LMDB_READER_HPP_
