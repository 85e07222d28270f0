#include <algorithm>

#include "kernels/launch.cuh"
#include "kernels/step_kernels.hpp"

namespace kernels {
namespace {

constexpr int kThreads = 256;

/// Passed by value, within the 4 KB that a kernel's arguments may take.
template <typename T>
struct Spans {
  static constexpr int kMost = 128;
  Span<T> at[kMost];
  int first;  // The index of at[0] in the whole list.
};

/// Eight values to a thread, until a large card is full.
int BlocksFor(int count) { return std::min(count / (8 * kThreads) + 1, 512); }

template <typename Visit>
__device__ void ForEachValue(int count, Visit visit) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    visit(i);
  }
}

template <typename T>
__global__ void CopySpans(const Spans<T> spans) {
  const Span<T> span = spans.at[blockIdx.y];
  ForEachValue(span.count, [&](int64_t i) { span.to[i] = span.from[i]; });
}

template <typename T>
__global__ void FlagWildSpans(const Spans<T> spans, int* unbounded) {
  const Span<T> span = spans.at[blockIdx.y];
  bool bounded = true;
  ForEachValue(span.count,
               [&](int64_t i) { bounded &= IsBounded(span.from[i]); });
  if (!bounded) unbounded[spans.first + blockIdx.y] = 1;
}

__global__ void DrawMask(DropoutMask mask, int count, unsigned* out) {
  ForEachValue(count, [&](int64_t i) { out[i] = mask.Keeps(i) ? ~0u : 0; });
}

/// Runs the kernel with one row of blocks for each span.
template <typename T, typename Kernel, typename... Arguments>
void LaunchOver(const std::vector<Span<T>>& all, Kernel kernel,
                Arguments... arguments) {
  const int total = all.size();
  for (int first = 0; first < total; first += Spans<T>::kMost) {
    Spans<T> spans{{}, first};
    const int rows = std::min(total - first, Spans<T>::kMost);
    int longest = 0;
    for (int i = 0; i < rows; ++i) {
      spans.at[i] = all[first + i];
      longest = std::max(longest, spans.at[i].count);
    }
    cuda::Launch(kernel, dim3(BlocksFor(longest), rows), kThreads, spans,
                 arguments...);
  }
}

}  // namespace

template <typename T>
void CopyOnGpu(const std::vector<Span<T>>& spans) {
  LaunchOver(spans, CopySpans<T>);
}

template <typename T>
void FindUnboundedOnGpu(const std::vector<Span<T>>& spans, int* unbounded) {
  cuda::Check(cudaMemsetAsync(unbounded, 0, spans.size() * sizeof(int)));
  LaunchOver(spans, FlagWildSpans<T>, unbounded);
}

void DrawOnGpu(DropoutMask mask, int count, unsigned* out) {
  cuda::Launch(DrawMask, BlocksFor(count), kThreads, mask, count, out);
}

template void CopyOnGpu(const std::vector<Span<float>>&);
template void CopyOnGpu(const std::vector<Span<double>>&);
template void FindUnboundedOnGpu(const std::vector<Span<float>>&, int*);
template void FindUnboundedOnGpu(const std::vector<Span<double>>&, int*);

}  // namespace kernels
