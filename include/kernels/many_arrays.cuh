#ifndef KERNELS_MANY_ARRAYS_CUH_
#define KERNELS_MANY_ARRAYS_CUH_

#include <algorithm>
#include <vector>

#include "kernels/launch.cuh"

// A net has hundreds of blobs, most of them tiny. So one launch serves many
// arrays, and gives each as many blocks as its length needs.
namespace kernels::cuda {

constexpr int kArrayThreads = 256, kValuesInBlock = 16 * kArrayThreads;

/// Passed by value, within the 4 KB that a kernel's arguments may take. An Item
/// has a `count` of values.
template <typename Item>
struct ManyArrays {
  static constexpr int kMost = 4000 / (sizeof(Item) + sizeof(int));

  /// Which of the items this block works on.
  __device__ int Index() const {
    int low = 0, high = size;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_block[middle] <= blockIdx.x ? low : high) = middle;
    }
    return low;
  }

  /// Calls visit(i) for this thread's values of that item.
  template <typename Visit>
  __device__ void ForEachValue(int index, Visit visit) const {
    const unsigned begin = (blockIdx.x - first_block[index]) * kValuesInBlock;
    const unsigned end =
        min(begin + kValuesInBlock, unsigned(items[index].count));
    for (unsigned i = begin + threadIdx.x; i < end; i += kArrayThreads)
      visit(i);
  }

  Item items[kMost];
  unsigned first_block[kMost];
  int size;
  int first;  ///< The place of items[0] in the whole list.
};

/// Launches kernel(some of the items, arguments...) until all have been served.
template <typename Item, typename Kernel, typename... Arguments>
void LaunchOver(const std::vector<Item>& all, Kernel kernel,
                Arguments... arguments) {
  for (size_t first = 0; first < all.size(); first += ManyArrays<Item>::kMost) {
    ManyArrays<Item> some{};
    some.first = first;
    some.size = std::min<size_t>(all.size() - first, ManyArrays<Item>::kMost);
    unsigned blocks = 0;
    for (int i = 0; i < some.size; ++i) {
      some.items[i] = all[first + i];
      some.first_block[i] = blocks;
      blocks += (some.items[i].count - 1) / kValuesInBlock + 1;
    }
    Launch(kernel, blocks, kArrayThreads, some, arguments...);
  }
}

}  // namespace kernels::cuda

#endif  // KERNELS_MANY_ARRAYS_CUH_
