#include "caffe/engine/gpu/card.hpp"

#include "caffe/common.hpp"
#include "caffe/system/memory_limit.hpp"

namespace caffe::engine {
namespace {

int CurrentCard() {
  int card = 0;
  CUDA_CHECK(cudaGetDevice(&card));
  return card;
}

int Attribute(cudaDeviceAttr attribute) {
  int value = 0;
  CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, CurrentCard()));
  return value;
}

}  // namespace

std::shared_ptr<void> OwnOnCard(void* object,
                                std::function<void(void*)> release) {
  return {object, [card = CurrentCard(), release](void* object) {
            int current = card;
            if (cudaGetDevice(&current) == cudaSuccess &&
                cudaSetDevice(card) == cudaSuccess) {
              release(object);
            }
            if (current != card) cudaSetDevice(current);
            cudaGetLastError();
          }};
}

std::shared_ptr<void> AllocateOnCard(size_t size) {
  // A share of a virtual GPU has none, for one.
  const bool pools = Attribute(cudaDevAttrMemoryPoolsSupported);
  return OwnOnCard(AllocateOnGpu(size, pools), [pools](void* block) {
    pools ? cudaFreeAsync(block, nullptr) : cudaFree(block);
  });
}

bool CardHasBfloat() {
  return Attribute(cudaDevAttrComputeCapabilityMajor) >= 8;
}

}  // namespace caffe::engine
