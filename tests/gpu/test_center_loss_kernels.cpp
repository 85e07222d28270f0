// CenterLoss's CUDA kernels against its CPU kernels.
#include <random>

#include "kernel_test.hpp"
#include "kernels/center_loss/cpu.hpp"
#include "kernels/center_loss/gpu.hpp"

namespace kernels {
namespace {

struct Case {
  int outer, dim, inner, classes, passes;
  Distance distance = Distance::kL2;
  double margin = 1;
  bool weighted = false;
};

class CenterLossKernels : public KernelTest,
                          public testing::WithParamInterface<Case> {};

Totals Download(PartialTotals found) {
  std::vector<Totals> parts(found.count);
  cuda::Check(cudaMemcpy(parts.data(), found.parts,
                         parts.size() * sizeof(Totals),
                         cudaMemcpyDeviceToHost));
  return found.Sum(parts.data());
}

/// The totals and gradient of each pass, then the centers after one commit.
template <typename Pass, typename Commit>
Pinned<double> Step(const Case& c, Pass pass, Commit commit) {
  std::mt19937 random(1);
  const auto normal = [&] { return std::normal_distribution<>()(random); };
  Pinned<double> results, centers(c.classes * c.dim);
  std::generate(centers.begin(), centers.begin() + centers.size() * 3 / 4,
                normal);
  for (int i = 0; i < c.passes; ++i) {
    Pinned<double> y(c.outer * c.inner), x(y.size() * c.dim);
    Pinned<double> gradient(x.size(), NAN);
    std::generate(x.begin(), x.end(), normal);
    for (double& label : y) label = random() % 8 ? random() % c.classes : -1.0;
    Pinned<double> w(y.size());
    for (double& weight : w) weight = std::max(0.0, normal());
    const Totals totals =
        pass(Batch<double>{x.data(), y.data(), c.outer, c.dim, c.inner,
                           c.weighted ? w.data() : nullptr},
             centers.data(), gradient.data());
    WaitForCard();
    results.insert(results.end(),
                   {totals.twice_loss, totals.pull, 1.0 * totals.valid});
    results.insert(results.end(), gradient.begin(), gradient.end());
  }
  commit(centers.data());
  WaitForCard();
  results.insert(results.end(), centers.begin(), centers.end());
  return results;
}

TEST_P(CenterLossKernels, MatchTheCpuInEitherThreadOrder) {
  const Case c = GetParam();
  const Rule<double> rule{
      {c.classes, true, -1}, 0.5, c.margin, true, c.distance};
  Stage<double> stage(c.dim);
  Cpu<double> cpu(rule);
  const auto expected = Step(
      c,
      [&](const Batch<double>& batch, const double* centers, double* gradient) {
        const Totals totals = cpu.Forward(batch, centers);
        cpu.Backward(batch, centers, 0.3, gradient, &stage);
        return totals;
      },
      [&](double* centers) { cpu.Commit(&stage, centers); });

  const auto on_gpu = [&](bool at_once) {
    Gpu<double> gpu(rule);
    stage.Clear();
    return Step(
        c,
        [&](const Batch<double>& batch, const double* centers,
            double* gradient) {
          if (at_once) {
            if (gpu.has_stage()) gpu.MoveStage(&stage);
            const auto found =
                gpu.ForwardAndBackward(batch, centers, 0.3, gradient, true);
            gpu.KeepStage(batch);
            return Download(found);
          }
          const Totals totals = Download(gpu.Forward(batch, centers));
          if (gpu.has_stage()) gpu.MoveStage(&stage);
          gpu.Backward(batch, centers, 0.3, gradient, true);
          return totals;
        },
        [&](double* centers) {
          if (stage.size() == 0) return gpu.Commit(centers);
          gpu.MoveStage(&stage);
          gpu.Commit(stage, centers);
        });
  };
  for (const bool at_once : {false, true}) {
    std::vector<Pinned<double>> runs;
    InEitherThreadOrder([&] { runs.push_back(on_gpu(at_once)); });
    const auto& found = runs[0];
    for (size_t i = 0; i < found.size(); ++i) {
      ASSERT_NEAR(found[i], expected[i], 1e-9) << i;
    }
    EXPECT_TRUE(found == runs[1]);
  }
}

INSTANTIATE_TEST_SUITE_P(
    Shapes, CenterLossKernels,
    testing::Values(Case{1, 1, 1, 1, 1}, Case{37, 2, 1, 5, 1},
                    Case{70, 300, 1, 40, 1}, Case{70, 33, 1, 40, 3},
                    Case{3, 37, 45, 6, 2}, Case{8300, 3, 1, 4, 1},
                    Case{70, 33, 1, 40, 2, Distance::kL1, 0},
                    Case{70, 33, 1, 40, 2, Distance::kCosine, 0.1},
                    Case{70, 300, 1, 40, 1, Distance::kL2, 1, true},
                    Case{3, 37, 45, 6, 2, Distance::kL2, 0, true},
                    Case{4300, 3, 1, 4, 1, Distance::kL2, 0, true}));

TEST_F(KernelTest, CenterLossFindsBadLabelsAndDivergence) {
  Gpu<float> gpu({{2, false, 0}, 0.5, 0, false});
  const Pinned<float> centers{0, 0}, x{1, 1, 1, 1, INFINITY};
  const Pinned<float> y{-1, 2, 0.5, NAN, 1};
  const Totals totals =
      Download(gpu.Forward({x.data(), y.data(), 5, 1, 1}, centers.data()));
  EXPECT_EQ(totals.bad, 4);
  EXPECT_FALSE(std::isfinite(totals.twice_loss));
}

}  // namespace
}  // namespace kernels
