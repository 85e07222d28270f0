#ifndef KERNELS_STEP_KERNELS_HPP_
#define KERNELS_STEP_KERNELS_HPP_

#include <vector>

#include "kernels/random.hpp"

// The solver's own small kernels. A net has hundreds of blobs, so on a GPU one
// launch serves many.
namespace kernels {

template <typename T>
struct Span {
  const T* from;
  T* to;  // Only for a copy.
  int count;
};

/// False for NaN, and for a value whose square Adam or clipping cannot hold.
template <typename T>
KERNELS_HOST_DEVICE bool IsBounded(T value) {
  constexpr T kLimit = sizeof(T) == 4 ? 1e19 : 1e154;
  return (value < kLimit) & (value > -kLimit);
}

/// Which values of a blob one pass of Dropout keeps.
struct DropoutMask {
  uint64_t key, first;
  float ratio;

  KERNELS_HOST_DEVICE bool Keeps(int64_t i) const {
    return RandomFraction(Random(key, first + i)) >= ratio;
  }
};

/// Sets each span's `to` to zero, on all the threads.
template <typename T>
void ClearOnCpu(const std::vector<Span<T>>& spans);

/// A span with no `from` is set to zero.
template <typename T>
void CopyOnGpu(const std::vector<Span<T>>& spans);

/// Sets unbounded[i] to whether span i holds a value that is not bounded.
template <typename T>
void FindUnboundedOnGpu(const std::vector<Span<T>>& spans, int* unbounded);

/// Writes all ones for a value that is kept, as Caffe's kernels expect, or 0.
void DrawOnGpu(DropoutMask mask, int count, unsigned* out);

}  // namespace kernels

#endif  // KERNELS_STEP_KERNELS_HPP_
