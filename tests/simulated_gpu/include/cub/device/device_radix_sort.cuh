#ifndef SIMULATED_GPU_CUB_DEVICE_RADIX_SORT_CUH_
#define SIMULATED_GPU_CUB_DEVICE_RADIX_SORT_CUH_

#include <cuda_runtime.h>

namespace cub::DeviceRadixSort {

/// A stable sort on bits [low, high) of the keys. Without scratch, it only
/// says how many bytes of that it needs.
cudaError_t SortPairs(void* scratch, size_t& bytes, const int* keys,
                      int* sorted_keys, const int* values, int* sorted_values,
                      int count, int low, int high);

}  // namespace cub::DeviceRadixSort

#endif  // SIMULATED_GPU_CUB_DEVICE_RADIX_SORT_CUH_
