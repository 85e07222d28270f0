#include "caffe/system/memory_limit.hpp"

#include <algorithm>
#include <atomic>
#include <iomanip>
#include <set>

#include "caffe/net.hpp"
#include "caffe/system/limits.hpp"

namespace caffe {
namespace {

// A look at what is free takes as long as filling a megabyte.
constexpr size_t kBytesWorthALook = 32 << 20;

void RefuseIfShort(size_t bytes, bool on_gpu) {
  size_t on_card = 0;
#ifndef CPU_ONLY
  size_t total;
  if (on_gpu) CUDA_CHECK(cudaMemGetInfo(&on_card, &total));
  if (on_gpu && bytes > on_card) {
    // CUDA's pool gives back freed memory only when the host waits.
    CUDA_CHECK(cudaStreamSynchronize(nullptr));
    CUDA_CHECK(cudaMemGetInfo(&on_card, &total));
  }
#endif
  const double free = on_gpu ? on_card : FreeHostMemory();
  REFUSE_IF(bytes > free) << std::fixed << std::setprecision(2)
                          << "The net needs at least " << bytes / 1e9
                          << " GB more " << (on_gpu ? "GPU " : "")
                          << "memory, and " << free / 1e9 << " GB is free. Use "
                          << "a smaller batch (with iter_size), input or net.";
}

}  // namespace

void RequireMemory(size_t bytes, bool on_gpu) {
  if (bytes >= kBytesWorthALook) RefuseIfShort(bytes, on_gpu);
}

void ClaimMemory(size_t bytes) {
  static std::atomic<size_t> unchecked;
  if ((unchecked += bytes) < kBytesWorthALook) return;
  unchecked = 0;
  RefuseIfShort(std::max(bytes, kBytesWorthALook), false);
}

#ifndef CPU_ONLY
void* AllocateOnGpu(size_t bytes, bool pooled) {
  void* block = nullptr;
  const auto allocate = [&] {
    const cudaError_t status = pooled ? cudaMallocAsync(&block, bytes, nullptr)
                                      : cudaMalloc(&block, bytes);
    if (status != cudaSuccess) ClearGpuError();
    return status;
  };
  cudaError_t status = allocate();
  if (status == cudaErrorMemoryAllocation) {
    CUDA_CHECK(cudaStreamSynchronize(nullptr));  // As in RefuseIfShort.
    status = allocate();
  }
  REFUSE_IF(status == cudaErrorMemoryAllocation)
      << "The GPU's memory has no room for " << (bytes + 999999) / 1000000
      << " MB more. Use a smaller batch (with "
      << "iter_size), input or net.";
  CUDA_CHECK(status);
  return block;
}
#endif

template <typename Dtype>
void CheckPassFits(Net<Dtype>& net, int start, int end,
                   const std::function<bool(int)>& fills_tops) {
  // A script may have enlarged an input without telling the layers.
  const auto is_large = [](const Blob<Dtype>* input) {
    return input->count() * sizeof(Dtype) >= kBytesWorthALook / 4;
  };
  if (start == 0 && std::any_of(net.input_blobs().begin(),
                                net.input_blobs().end(), is_large)) {
    try {
      net.Reshape();
    } catch (const Error&) {
      // Shapes may depend on the data. The pass reports what is really wrong.
    }
  }
  const bool training = net.step().solver && net.phase() == TRAIN;
  std::set<const SyncedMemory*> counted;
  size_t bytes = 0;
  const auto count = [&](const shared_ptr<SyncedMemory>& memory) {
    if (memory->head() == SyncedMemory::UNINITIALIZED &&
        counted.insert(memory.get()).second) {
      bytes += memory->size();
    }
  };
  for (int i = start; i <= end; ++i) {
    // These show their bottom's or their prefetched memory.
    const string type = net.layers()[i]->type();
    if (type == "Split" || type == "Flatten" || net.bottom_vecs()[i].empty() ||
        (fills_tops && !fills_tops(i))) {
      continue;
    }
    for (const Blob<Dtype>* top : net.top_vecs()[i]) {
      if (top->count() == 0) continue;
      count(top->data());
      if (training && net.layer_need_backward()[i]) count(top->diff());
    }
  }
  RequireMemory(bytes, Caffe::mode() == Caffe::GPU);
}

template <typename Dtype>
void CheckUpdateFits(const vector<Blob<Dtype>*>& parameters) {
  size_t values = 0;
  for (const Blob<Dtype>* blob : parameters) values += blob->count();
  RequireMemory(2 * values * sizeof(Dtype), Caffe::mode() == Caffe::GPU);
}

template void CheckPassFits(Net<float>&, int, int,
                            const std::function<bool(int)>&);
template void CheckPassFits(Net<double>&, int, int,
                            const std::function<bool(int)>&);
template void CheckUpdateFits(const vector<Blob<float>*>&);
template void CheckUpdateFits(const vector<Blob<double>*>&);

}  // namespace caffe
