#include <omp.h>

#include "kernels/parallel.hpp"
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

void UpdateOnCpu(const std::vector<DenseUpdate>& updates) {
  int64_t total = 0;
  for (const DenseUpdate& update : updates) total += update.count;
  // The threads meet once, not once for each parameter.
  const int shares = omp_get_max_threads();
  ParallelFor(shares, total, [&](int64_t i) {
    for (const DenseUpdate& update : updates) {
      UpdateRange(update, update.count * i / shares,
                  update.count * (i + 1) / shares);
    }
  });
}

template <typename T>
void ClearOnCpu(const std::vector<Span<T>>& spans) {
  int64_t total = 0;
  for (const Span<T>& span : spans) total += span.count;
  const int shares = omp_get_max_threads();
  ParallelFor(shares, total, [&](int64_t i) {
    for (const Span<T>& span : spans) {
      std::fill(span.to + span.count * i / shares,
                span.to + span.count * (i + 1) / shares, T{});
    }
  });
}
template void ClearOnCpu(const std::vector<Span<float>>&);
template void ClearOnCpu(const std::vector<Span<double>>&);

}  // namespace kernels
