#include "caffe/solver/divergence.hpp"

#include <atomic>
#include <cmath>

#include "kernels/compiler.hpp"
#include "kernels/parallel.hpp"
#include "kernels/step_kernels.hpp"

namespace caffe {
namespace {

template <typename T>
KERNELS_SIMD_CLONES int CountUnbounded(const T* values, int count) {
  int unbounded = 0;
#pragma omp simd reduction(+ : unbounded)
  for (int i = 0; i < count; ++i) unbounded += !kernels::IsBounded(values[i]);
  return unbounded;
}

/// The index of the last span with a value that is not bounded, or -1. The last
/// is nearest to the cause, because gradients flow backwards.
template <typename T>
int LastUnbounded(const vector<kernels::Span<T>>& spans, Blob<int>* flags) {
  int index = spans.size();
  if (Caffe::mode() == Caffe::CPU) {
    while (index--) {
      std::atomic<bool> unbounded = false;
      kernels::ForEachPiece(spans[index].count, [&](int64_t start, int size) {
        if (CountUnbounded(spans[index].from + start, size)) unbounded = true;
      });
      if (unbounded) break;
    }
    return index;
  }
  if (spans.empty()) return -1;
  flags->Reshape({index});
#ifndef CPU_ONLY
  kernels::FindUnboundedOnGpu(spans, flags->mutable_gpu_data());
#endif
  while (index-- && !flags->cpu_data()[index]) continue;
  return index;
}

template <typename Dtype>
string OwnerOf(const Net<Dtype>& net, const Blob<Dtype>* wanted) {
  for (size_t i = 0; i < net.layers().size(); ++i) {
    for (const auto& blob : net.layers()[i]->blobs()) {
      if (blob.get() == wanted) return net.layer_names()[i];
    }
  }
  return "";
}

}  // namespace

template <typename Dtype>
void CheckNotDiverged(Net<Dtype>& net, Blob<int>* flags) {
  const bool cpu = Caffe::mode() == Caffe::CPU;
  vector<Blob<Dtype>*> blobs = net.statistics().blobs();
  const int statistics = blobs.size();
  vector<kernels::Span<Dtype>> spans;
  for (const Blob<Dtype>* blob : blobs) {
    spans.push_back(
        {cpu ? blob->cpu_data() : blob->gpu_data(), nullptr, blob->count()});
  }
  for (Blob<Dtype>* blob : net.learnable_params()) {
    blobs.push_back(blob);
    spans.push_back(
        {cpu ? blob->cpu_diff() : blob->gpu_diff(), nullptr, blob->count()});
  }
  const int unbounded = LastUnbounded(spans, flags);
  if (unbounded < 0) return;
  throw Diverged(string(unbounded < statistics ? "A statistic" : "A gradient") +
                 " of layer '" + OwnerOf(net, blobs[unbounded]) +
                 "' is NaN or huge at iteration " +
                 std::to_string(net.step().iteration));
}

template void CheckNotDiverged(Net<float>&, Blob<int>*);
template void CheckNotDiverged(Net<double>&, Blob<int>*);

}  // namespace caffe
