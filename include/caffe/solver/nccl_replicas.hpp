#ifndef CAFFE_SOLVER_NCCL_REPLICAS_HPP_
#define CAFFE_SOLVER_NCCL_REPLICAS_HPP_
#ifdef USE_NCCL

#include <boost/thread/barrier.hpp>
#include <functional>
#include <string>
#include <vector>

#include "caffe/replicas.hpp"
#include "caffe/syncedmem.hpp"
#include "caffe/util/nccl.hpp"

namespace caffe {

class NcclReplicas : public Replicas {
 public:
  /// Both may be set later, before the first step. Ranks that are processes
  /// have no barrier.
  NcclReplicas(const ncclComm_t* comm, boost::barrier* const* barrier)
      : comm_(comm), barrier_(barrier) {}

  /// Rank 0's bytes, in device memory, to all.
  void Broadcast(void* data, size_t bytes) {
    Fenced(
        [&] { return ncclBcast(data, bytes, ncclChar, 0, *comm_, nullptr); });
  }
  template <typename T>
  void Sum(T* data, size_t count, cudaStream_t stream) {
    Fenced([&] {
      return ncclAllReduce(data, data, count, nccl::dataType<T>::type, ncclSum,
                           *comm_, stream);
    });
  }

 protected:
  vector<string> AllGather(const string& mine) override;

 private:
  /// Allocating or freeing waits for the kernels of every card, and a
  /// collective's kernel waits until all ranks have launched theirs. So from
  /// the first launch to the last, no rank's thread may do anything else.
  void Fenced(const std::function<ncclResult_t()>& launch);
  /// Each rank's bytes, padded to the same size, end to end.
  string GatherPadded(const string& mine, size_t size);

  const ncclComm_t* comm_;
  boost::barrier* const* barrier_;
  shared_ptr<SyncedMemory> buffer_;
};

}  // namespace caffe

#endif  // USE_NCCL
#endif  // CAFFE_SOLVER_NCCL_REPLICAS_HPP_
