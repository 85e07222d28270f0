// The part of NCCL that Caffe calls, for the simulated card. The ranks must be
// threads of one process.

#ifndef SIMULATED_GPU_NCCL_H_
#define SIMULATED_GPU_NCCL_H_

#include <cuda_runtime.h>

#define NCCL_UNIQUE_ID_BYTES 128

enum ncclResult_t { ncclSuccess, ncclInvalidUsage = 5 };
enum ncclDataType_t { ncclChar, ncclFloat, ncclDouble };
enum ncclRedOp_t { ncclSum };
struct ncclUniqueId {
  char internal[NCCL_UNIQUE_ID_BYTES];
};
using ncclComm_t = struct ncclComm*;

const char* ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int* cards);
ncclResult_t ncclCommInitRank(ncclComm_t*, int ranks, ncclUniqueId, int rank);
ncclResult_t ncclCommDestroy(ncclComm_t);
ncclResult_t ncclCommCount(ncclComm_t, int* ranks);
ncclResult_t ncclCommUserRank(ncclComm_t, int* rank);
ncclResult_t ncclBcast(void* values, size_t count, ncclDataType_t, int root,
                       ncclComm_t, cudaStream_t);
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count,
                           ncclDataType_t, ncclRedOp_t, ncclComm_t,
                           cudaStream_t);
ncclResult_t ncclAllGather(const void* from, void* to, size_t count,
                           ncclDataType_t, ncclComm_t, cudaStream_t);

#endif  // SIMULATED_GPU_NCCL_H_
