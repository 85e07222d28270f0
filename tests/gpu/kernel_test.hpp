// For tests that run one kernel on the GPU and on the CPU, and compare.

#ifndef TESTS_GPU_KERNEL_TEST_HPP_
#define TESTS_GPU_KERNEL_TEST_HPP_

#include <gtest/gtest.h>

#include <vector>

#include "caffe/system/gpu.hpp"
#include "kernels/launch.cuh"

#ifdef SIMULATED_GPU
#include <simulated_gpu.h>
#endif

namespace kernels {

template <typename T>
struct PinnedAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    T* values;
    cuda::Check(cudaMallocHost(&values, count * sizeof(T)));
    return values;
  }
  void deallocate(T* values, size_t) { cudaFreeHost(values); }
  bool operator==(const PinnedAllocator&) const { return true; }
  bool operator!=(const PinnedAllocator&) const { return false; }
};

/// An array that both the host and the card can use.
template <typename T>
using Pinned = std::vector<T, PinnedAllocator<T>>;

inline void WaitForCard() { cuda::Check(cudaStreamSynchronize(nullptr)); }

/// Calls run() twice. The simulated card runs its threads in the opposite order
/// the second time, so that a missing barrier changes the result.
template <typename Run>
void InEitherThreadOrder(const Run& run) {
  for ([[maybe_unused]] const bool reversed : {false, true}) {
#ifdef SIMULATED_GPU
    simulated_gpu_set("reversed", reversed);
#endif
    run();
  }
}

class KernelTest : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    if (!caffe::GpuCount()) GTEST_SKIP() << "needs a card";
  }
};

}  // namespace kernels

#endif  // TESTS_GPU_KERNEL_TEST_HPP_
