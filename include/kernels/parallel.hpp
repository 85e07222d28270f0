#ifndef KERNELS_PARALLEL_HPP_
#define KERNELS_PARALLEL_HPP_

#include <algorithm>
#include <cstdint>

#include "kernels/compiler.hpp"

namespace kernels {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// Fewer values do not repay waking the threads.
constexpr int64_t kWorthThreads = 1 << 15;
constexpr int64_t kWorthProducts = 16 * kWorthThreads;

/// Calls body(i) for each i below `tasks`, on OpenMP's threads if the `values`
/// touched in all are enough. `body` must not throw.
template <typename Body>
void ParallelFor(int64_t tasks, int64_t values, const Body& body) {
  if (values < kWorthThreads) {  // Even a team of one costs a system call.
    for (int64_t i = 0; i < tasks; ++i) body(i);
    return;
  }
#pragma omp parallel for schedule(static)
  for (int64_t i = 0; i < tasks; ++i) body(i);
}

/// Calls body(start, size) on pieces of [0, count) that fit the first cache.
template <typename Body>
void ForEachPiece(int64_t count, const Body& body) {
  constexpr int64_t kPiece = 2048;
  ParallelFor(CeilDiv(count, kPiece), count, [&](int64_t i) {
    body(i * kPiece, static_cast<int>(std::min(kPiece, count - i * kPiece)));
  });
}

}  // namespace kernels

#endif  // KERNELS_PARALLEL_HPP_
