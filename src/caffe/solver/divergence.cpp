#include "caffe/solver/divergence.hpp"

#include <atomic>
#include <cmath>

#include "caffe/layers/rows.hpp"
#include "caffe/system/late_results.hpp"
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

template <typename T>
bool HasUnbounded(const kernels::Span<T>& span) {
  std::atomic<bool> unbounded = false;
  kernels::ForEachPiece(span.count, [&](int64_t start, int size) {
    if (CountUnbounded(span.from + start, size)) unbounded = true;
  });
  return unbounded;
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
void DivergenceCheck<Dtype>::Start(Net<Dtype>& net) {
  vector<kernels::Span<Dtype>> spans;
  for (const Blob<Dtype>* blob : net.statistics().blobs()) {
    spans.push_back({rows::Data(blob), nullptr, blob->count()});
  }
  for (const Blob<Dtype>* blob : net.learnable_params()) {
    spans.push_back({rows::Diff(blob), nullptr, blob->count()});
  }
  // The last is nearest to the cause, because gradients flow backwards.
  int& last = last_unbounded_ = int(spans.size()) - 1;
  if (!rows::OnGpu() || spans.empty()) {
    while (last >= 0 && !HasUnbounded(spans[last])) --last;
  } else {
#ifndef CPU_ONLY
    flags_.Reshape({last + 1});
    kernels::FindUnboundedOnGpu(spans, flags_.mutable_gpu_data());
    LateResults::Read(net.step(), flags_.gpu_data(), spans.size(),
                      [&last](const int* flags) {
                        while (last >= 0 && !flags[last]) --last;
                      });
#endif
  }
  started_ = true;
}

template <typename Dtype>
void DivergenceCheck<Dtype>::Finish(Net<Dtype>& net) {
  if (!started_) Start(net);
  started_ = false;
  if (last_unbounded_ < 0) return;
  const vector<Blob<Dtype>*>& statistics = net.statistics().blobs();
  const int gradient = last_unbounded_ - int(statistics.size());
  const Blob<Dtype>* blob = gradient < 0 ? statistics[last_unbounded_]
                                         : net.learnable_params()[gradient];
  throw Diverged(string(gradient < 0 ? "A statistic" : "A gradient") +
                 " of layer '" + OwnerOf(net, blob) +
                 "' is NaN or huge at iteration " +
                 std::to_string(net.step().iteration));
}

INSTANTIATE_CLASS(DivergenceCheck);

}  // namespace caffe
