#ifndef KERNELS_SHARES_HPP_
#define KERNELS_SHARES_HPP_

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <vector>

#include "kernels/parallel.hpp"

namespace kernels {

/// Where share i starts, when `count` things are cut into `shares` runs.
constexpr int64_t ShareStart(int64_t count, int shares, int i) {
  return count * i / shares;
}

/// Calls body(i) for each share, on threads that each act as the only one
/// towards the libraries that they call. `body` may throw.
template <typename Body>
void ForEachShare(int shares, const Body& body) {
  std::vector<std::exception_ptr> errors(shares);
  const int threads = omp_get_max_threads();
  ParallelFor(shares, shares > 1 && threads > 1 ? kWorthThreads : 0,
              [&](int i) {
                omp_set_num_threads(1);
                try {
                  body(i);
                } catch (...) {
                  errors[i] = std::current_exception();
                }
              });
  omp_set_num_threads(threads);
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

/// Calls body(first, count) for each thread's share of `length`, or once for
/// all of it if the `products` are few.
template <typename Body>
void InShares(int64_t length, int unit, int64_t products, const Body& body) {
  const int64_t units = CeilDiv(length, unit);
  const int shares = std::min<int64_t>(omp_get_max_threads(), units);
  if (shares == 1 || products < kWorthProducts) return body(0, length);
  ForEachShare(shares, [&](int i) {
    const int64_t first = ShareStart(units, shares, i) * unit;
    body(first, ShareStart(units, shares, i + 1) * unit - first);
  });
}

}  // namespace kernels

#endif  // KERNELS_SHARES_HPP_
