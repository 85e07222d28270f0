#ifndef CAFFE_UTIL_NCCL_REPLICAS_HPP_
#define CAFFE_UTIL_NCCL_REPLICAS_HPP_
#ifdef USE_NCCL

#include <string>
#include <vector>

#include "caffe/replicas.hpp"
#include "caffe/syncedmem.hpp"
#include "caffe/util/nccl.hpp"

namespace caffe {

class NcclReplicas : public Replicas {
 public:
  /// The communicator may be connected later, before the first step.
  explicit NcclReplicas(const ncclComm_t* comm) : comm_(comm) {}

 protected:
  vector<string> AllGather(const string& mine) override;

 private:
  /// Each rank's bytes, padded to the same size, end to end.
  string GatherPadded(const string& mine, size_t size);

  const ncclComm_t* comm_;
  shared_ptr<SyncedMemory> buffer_;
};

}  // namespace caffe

#endif  // USE_NCCL
#endif  // CAFFE_UTIL_NCCL_REPLICAS_HPP_
