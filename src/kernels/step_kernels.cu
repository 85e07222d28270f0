#include "kernels/many_arrays.cuh"
#include "kernels/step_kernels.hpp"

namespace kernels {
namespace {

using cuda::kArrayThreads;
using cuda::LaunchOver;
using cuda::ManyArrays;

template <typename T>
__global__ void CopySpans(const ManyArrays<Span<T>> spans) {
  const int index = spans.Index();
  const Span<T> span = spans.items[index];
  spans.ForEachValue(
      index, [&](unsigned i) { span.to[i] = span.from ? span.from[i] : 0; });
}

template <typename T>
__global__ void FlagUnboundedSpans(const ManyArrays<Span<T>> spans,
                                   int* unbounded) {
  const int index = spans.Index();
  const T* values = spans.items[index].from;
  bool bounded = true;
  spans.ForEachValue(index,
                     [&](unsigned i) { bounded &= IsBounded(values[i]); });
  if (!bounded) unbounded[spans.first + index] = 1;
}

__global__ void DrawMask(DropoutMask mask, unsigned count, unsigned* out) {
  const unsigned i = blockIdx.x * kArrayThreads + threadIdx.x;
  if (i < count) out[i] = mask.Keeps(i) ? ~0u : 0;
}

}  // namespace

template <typename T>
void CopyOnGpu(const std::vector<Span<T>>& spans) {
  LaunchOver(spans, CopySpans<T>);
}

template <typename T>
void FindUnboundedOnGpu(const std::vector<Span<T>>& spans, int* unbounded) {
  cuda::Check(cudaMemsetAsync(unbounded, 0, spans.size() * sizeof(int)));
  LaunchOver(spans, FlagUnboundedSpans<T>, unbounded);
}

void DrawOnGpu(DropoutMask mask, int count, unsigned* out) {
  cuda::Launch(DrawMask, count / kArrayThreads + 1, kArrayThreads, mask, count,
               out);
}

template void CopyOnGpu(const std::vector<Span<float>>&);
template void CopyOnGpu(const std::vector<Span<double>>&);
template void FindUnboundedOnGpu(const std::vector<Span<float>>&, int*);
template void FindUnboundedOnGpu(const std::vector<Span<double>>&, int*);

}  // namespace kernels
