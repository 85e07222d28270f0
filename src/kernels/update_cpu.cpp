#include <omp.h>

#include "kernels/shares.hpp"
#include "kernels/step_kernels.hpp"
#include "kernels/update_rule.hpp"

namespace kernels {

KERNELS_SIMD_CLONES __attribute__((flatten)) void UpdateRange(
    const DenseUpdate u, int64_t first, int64_t end) {
  u.rule.Apply(u.data, u.history, u.second_history,
               [&](auto update) KERNELS_INLINED {
#pragma omp simd
                 for (int64_t i = first; i < end; ++i)
                   u.diff[i] = update(i, u.diff[i]);
               });
}

/// Calls body(array, first, end) for each thread's share of each array. The
/// threads meet once, not once for each array.
template <typename Array, typename Body>
void ShareEach(const std::vector<Array>& arrays, const Body& body) {
  int64_t total = 0;
  for (const Array& array : arrays) total += array.count;
  const int shares = omp_get_max_threads();
  ParallelFor(shares, total, [&](int i) {
    for (const Array& array : arrays) {
      body(array, ShareStart(array.count, shares, i),
           ShareStart(array.count, shares, i + 1));
    }
  });
}

void UpdateOnCpu(const std::vector<DenseUpdate>& updates) {
  ShareEach(updates, [](const DenseUpdate& update, int64_t first, int64_t end) {
    UpdateRange(update, first, end);
  });
}

template <typename T>
void ClearOnCpu(const std::vector<Span<T>>& spans) {
  ShareEach(spans, [](const Span<T>& span, int64_t first, int64_t end) {
    std::fill(span.to + first, span.to + end, T{});
  });
}
template void ClearOnCpu(const std::vector<Span<float>>&);
template void ClearOnCpu(const std::vector<Span<double>>&);

}  // namespace kernels
