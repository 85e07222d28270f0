// The solver's CUDA kernels, emulated.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "../../src/kernels/step_kernels.cu"

namespace kernels {
namespace {

/// More spans than one launch takes, and one longer than a block's share.
class EmulatedSpans : public testing::Test {
 protected:
  void SetUp() override {
    for (int i = 0; i < 131; ++i) {
      from.emplace_back(i == 129 ? 2500 : i);
      std::iota(from[i].begin(), from[i].end(), i);
      to.emplace_back(from[i].size());
      spans.push_back({from[i].data(), to[i].data(), int(to[i].size())});
    }
  }
  std::vector<std::vector<float>> from, to;
  std::vector<Span<float>> spans;
};

TEST_F(EmulatedSpans, AreCopied) {
  CopyOnGpu(spans);
  EXPECT_EQ(to, from);
}

TEST_F(EmulatedSpans, AreFlaggedWhereWild) {
  std::vector<int> unbounded(spans.size(), 7), expected(spans.size());
  from[1].back() = -INFINITY;
  from[127].front() = 1e20;
  from[129].back() = NAN;
  expected[1] = expected[127] = expected[129] = 1;
  FindUnboundedOnGpu(spans, unbounded.data());
  EXPECT_EQ(unbounded, expected);
}

TEST(EmulatedDropout, DrawsTheHostsMask) {
  const DropoutMask mask{5, uint64_t{1} << 40, 0.3f};
  std::vector<unsigned> found(4500, 7), expected;
  for (int i = 0; i < 4500; ++i) expected.push_back(mask.Keeps(i) ? ~0u : 0);
  DrawOnGpu(mask, found.size(), found.data());
  EXPECT_EQ(found, expected);
}

}  // namespace
}  // namespace kernels
