#include "caffe/common.hpp"
#include "caffe/engine/gpu/gpu_queue.hpp"

namespace caffe::engine {

Memory AllocateOnCard(size_t size) {
  int card = 0;
  CUDA_CHECK(cudaGetDevice(&card));
  void* block = nullptr;
  const cudaError_t status = cudaMallocAsync(&block, size, nullptr);
  if (status == cudaErrorMemoryAllocation) cudaGetLastError();
  REFUSE_IF(status == cudaErrorMemoryAllocation)
      << "The card has no room for " << (size >> 20) << " MB more. Use a "
      << "smaller batch (with iter_size), input or net.";
  CUDA_CHECK(status);
  // It may be freed in another mode, on another thread, or after CUDA has
  // ended.
  return {block, [card](void* block) {
            int current = card;
            const bool freed = cudaGetDevice(&current) == cudaSuccess &&
                               cudaSetDevice(card) == cudaSuccess &&
                               cudaFreeAsync(block, nullptr) == cudaSuccess;
            if (current != card) cudaSetDevice(current);
            if (!freed) cudaGetLastError();
          }};
}

bool CardHasBfloat() {
  int card = 0, major = 0;
  CUDA_CHECK(cudaGetDevice(&card));
  CUDA_CHECK(
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, card));
  return major >= 8;
}

}  // namespace caffe::engine
