#include <algorithm>

#include "kernels/launch.cuh"
#include "kernels/update_rule.hpp"

namespace kernels {
namespace {

constexpr int kUpdateThreads = 256;

/// As many parameters as fit in a kernel's 4 KB of arguments.
struct DenseUpdates {
  static constexpr int kMost = 4096 / sizeof(DenseUpdate);
  DenseUpdate each[kMost];
};

__global__ void UpdateParameters(const DenseUpdates updates) {
  const DenseUpdate u = updates.each[blockIdx.y];
  u.rule.Apply(u.data, u.history, u.second_history, [&](auto update) {
    for (int64_t i = blockIdx.x * kUpdateThreads + threadIdx.x; i < u.count;
         i += gridDim.x * kUpdateThreads) {
      u.diff[i] = update(i, u.diff[i]);
    }
  });
}

}  // namespace

void UpdateOnGpu(const std::vector<DenseUpdate>& updates) {
  for (size_t first = 0; first < updates.size(); first += DenseUpdates::kMost) {
    DenseUpdates some{};
    const unsigned count =
        std::min<size_t>(DenseUpdates::kMost, updates.size() - first);
    std::copy_n(&updates[first], count, some.each);
    int largest = 0;
    for (const DenseUpdate& u : some.each) largest = std::max(largest, u.count);
    const int blocks = std::clamp(largest / (8 * kUpdateThreads), 1, 512);
    cuda::Launch(UpdateParameters, dim3(blocks, count), kUpdateThreads, some);
  }
}

}  // namespace kernels
