#include "kernels/many_arrays.cuh"
#include "kernels/update_rule.hpp"

namespace kernels {
namespace {

__global__ void UpdateParameters(const cuda::ManyArrays<DenseUpdate> updates) {
  const int index = updates.Index();
  const DenseUpdate u = updates.items[index];
  u.rule.Apply(u.data, u.history, u.second_history, [&](auto update) {
    updates.ForEachValue(index,
                         [&](unsigned i) { u.diff[i] = update(i, u.diff[i]); });
  });
}

}  // namespace

void UpdateOnGpu(const std::vector<DenseUpdate>& updates) {
  cuda::LaunchOver(updates, UpdateParameters);
}

}  // namespace kernels
