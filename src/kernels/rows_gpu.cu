#include <cuda_runtime.h>

#include <algorithm>
#include <limits>

#include "kernels/launch.cuh"
#include "row_kernels.hpp"

namespace kernels {
namespace {

constexpr int kLanesInWarp = 32;
constexpr int kMostLanes = 256;

template <typename T>
constexpr T kLowest = std::numeric_limits<T>::lowest();

struct BlockLanes {
  template <typename F>
  __device__ void For(int n, F f) const {
    for (int i = threadIdx.x; i < n; i += blockDim.x) f(i);
  }

  template <typename F>
  __device__ auto Sum(int n, F f) const {
    using T = decltype(f(0));
    return Fold(n, f, T(0), [](T a, T b) { return a + b; });
  }

  template <typename F>
  __device__ auto Max(int n, F f) const {
    using T = decltype(f(0));
    return Fold(n, f, kLowest<T>, [](T a, T b) { return b > a ? b : a; });
  }

  template <typename F>
  __device__ void Once(F f) const {
    if (threadIdx.x == 0) f();
  }

  /// Every thread gets the same result.
  template <typename F, typename T, typename Join>
  __device__ T Fold(int n, F f, T value, Join join) const {
    __shared__ T warps[kMostLanes / kLanesInWarp];
    For(n, [&](int i) { value = join(value, f(i)); });
    for (int distance = kLanesInWarp / 2; distance > 0; distance /= 2) {
      value = join(value, __shfl_xor_sync(~0u, value, distance));
    }
    if (threadIdx.x % kLanesInWarp == 0) {
      warps[threadIdx.x / kLanesInWarp] = value;
    }
    __syncthreads();
    value = warps[0];
    for (unsigned warp = 1; warp < blockDim.x / kLanesInWarp; ++warp) {
      value = join(value, warps[warp]);
    }
    __syncthreads();  // The next fold writes to `warps` again.
    return value;
  }
};

template <typename Kernel>
__global__ void RunBlockForRow(const Kernel kernel) {
  kernel(blockIdx.x, BlockLanes{});
}

}  // namespace

template <typename Kernel>
void RunRowsOnGpu(const Kernel& kernel, int rows, int width) {
  if (rows == 0) return;
  // About four values a thread keep its loads in flight.
  const int warps = width / (4 * kLanesInWarp);
  cuda::Launch(RunBlockForRow<Kernel>, rows,
               std::clamp(warps * kLanesInWarp, kLanesInWarp, kMostLanes),
               kernel);
}

KERNELS_ROW_KERNELS(RunRowsOnGpu)

}  // namespace kernels
