#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/compiler.hpp"
#include "row_kernels.hpp"

namespace kernels {
namespace {

struct VectorLanes {
  template <typename F>
  void For(int n, F f) const {
#pragma omp simd
    for (int i = 0; i < n; ++i) f(i);
  }

  template <typename F>
  auto Sum(int n, F f) const {
    decltype(f(0)) sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < n; ++i) sum += f(i);
    return sum;
  }

  template <typename F>
  auto Max(int n, F f) const {
    auto most = std::numeric_limits<decltype(f(0))>::lowest();
#pragma omp simd reduction(max : most)
    for (int i = 0; i < n; ++i) {
      const auto value = f(i);
      most = value > most ? value : most;
    }
    return most;
  }

  template <typename F>
  void Once(F f) const {
    f();
  }
};

// The kernel is a copy, so that no store can alias its fields.
template <typename Kernel>
KERNELS_SIMD_CLONES __attribute__((flatten)) void RunRange(const Kernel kernel,
                                                           int first, int end) {
  for (int row = first; row < end; ++row) kernel(row, VectorLanes{});
}

}  // namespace

template <typename Kernel>
void RunRowsOnCpu(const Kernel& kernel, int rows, int width) {
  constexpr int kWorthAThread = 1 << 15;
  const int64_t ranges =
      std::min<int64_t>(int64_t{rows} * width / kWorthAThread + 1, rows);
#pragma omp parallel for schedule(static) if (ranges > 1)
  for (int64_t i = 0; i < ranges; ++i) {
    RunRange(kernel, rows * i / ranges, rows * (i + 1) / ranges);
  }
}

KERNELS_ROW_KERNELS(RunRowsOnCpu)

}  // namespace kernels
