// The solver's CUDA kernels.
#include <cmath>
#include <numeric>

#include "kernel_test.hpp"
#include "kernels/step_kernels.hpp"

namespace kernels {
namespace {

/// More spans than one launch takes, and one longer than a block's share.
class SpanKernels : public KernelTest {
 protected:
  void SetUp() override {
    for (int i = 0; i < 171; ++i) {
      from.emplace_back(i == 129 ? 9500 : i);
      std::iota(from[i].begin(), from[i].end(), i);
      to.emplace_back(from[i].size());
      spans.push_back({from[i].data(), to[i].data(), int(to[i].size())});
    }
  }
  std::vector<Pinned<float>> from, to;
  std::vector<Span<float>> spans;
};

TEST_F(SpanKernels, AreCopied) {
  CopyOnGpu(spans);
  WaitForCard();
  EXPECT_EQ(to, from);
}

TEST_F(SpanKernels, AreFlaggedWhereWild) {
  Pinned<int> unbounded(spans.size(), 7), expected(spans.size());
  from[1].back() = -INFINITY;
  from[127].front() = 1e20;
  from[129].back() = NAN;
  expected[1] = expected[127] = expected[129] = 1;
  FindUnboundedOnGpu(spans, unbounded.data());
  WaitForCard();
  EXPECT_EQ(unbounded, expected);
}

TEST_F(KernelTest, DropoutDrawsTheHostsMask) {
  const DropoutMask mask{5, uint64_t{1} << 40, 0.3f};
  Pinned<unsigned> found(4500, 7), expected;
  for (int i = 0; i < 4500; ++i) expected.push_back(mask.Keeps(i) ? ~0u : 0);
  DrawOnGpu(mask, found.size(), found.data());
  WaitForCard();
  EXPECT_EQ(found, expected);
}

}  // namespace
}  // namespace kernels
