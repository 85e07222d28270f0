#ifndef TESTS_CUDA_ON_CPU_CUB_DEVICE_DEVICE_RADIX_SORT_CUH_
#define TESTS_CUDA_ON_CPU_CUB_DEVICE_DEVICE_RADIX_SORT_CUH_

#include <cuda_runtime.h>

#include <numeric>

namespace cub::DeviceRadixSort {

/// A stable sort on bits [low, high) of the keys.
inline cudaError_t SortPairs(void* scratch, size_t& bytes, const int* keys,
                             int* sorted_keys, const int* values,
                             int* sorted_values, int count, int low, int high) {
  bytes = 1;
  if (!scratch) return cudaSuccess;
  const auto key = [&](int i) { return keys[i] % (1L << high) >> low; };
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return key(a) < key(b); });
  for (int i = 0; i < count; ++i) {
    sorted_keys[i] = keys[order[i]];
    sorted_values[i] = values[order[i]];
  }
  return cudaSuccess;
}

}  // namespace cub::DeviceRadixSort

#endif  // TESTS_CUDA_ON_CPU_CUB_DEVICE_DEVICE_RADIX_SORT_CUH_
