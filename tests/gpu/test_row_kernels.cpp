// Each row kernel on the GPU, against the same kernel on the CPU.
#include <list>
#include <numeric>
#include <random>

#include "../../src/kernels/row_kernels.hpp"
#include "kernel_test.hpp"

namespace kernels {
namespace {

constexpr int kRows = 6;
using T = double;

/// Seeded arrays that live as long as it does.
struct Arrays {
  T* Uniform(int count, T low = -1, T high = 1) {
    Pinned<T>& values = reals.emplace_back(count);
    for (T& value : values) {
      value = std::uniform_real_distribution<T>(low, high)(random);
    }
    return values.data();
  }
  T* Positive(int count) { return Uniform(count, 0.5, 2); }
  const int* Ints(std::vector<int> values) {
    return ints.emplace_back(values.begin(), values.end()).data();
  }
  /// The first and last of the classes among them, and one that is ignored.
  Targets<T> Labels(int classes, int inner = 1) {
    reals.push_back({0, classes - 1.0, -1, 0, T(classes / 2), T(classes / 3)});
    return {{classes, true, -1}, reals.back().data(), inner};
  }

  std::mt19937 random{1};
  std::list<Pinned<T>> reals;
  std::list<Pinned<int>> ints;
};

/// The parameter is the width: under a warp, and several warps with a ragged
/// end.
class RowKernels : public KernelTest, public testing::WithParamInterface<int> {
 protected:
  /// `work` takes fresh arrays and a function that runs a kernel on some rows.
  template <typename Work>
  void Compare(Work work) {
    Arrays untouched, expected;
    work(untouched, [](const auto&, int) {});
    work(expected, [&](const auto& kernel, int rows) {
      RunRowsOnCpu(kernel, rows, width);
    });
    EXPECT_NE(expected.reals, untouched.reals);
    InEitherThreadOrder([&] {
      Arrays found;
      work(found, [&](const auto& kernel, int rows) {
        RunRowsOnGpu(kernel, rows, width);
        WaitForCard();
      });
      auto wanted = expected.reals.begin();
      for (const Pinned<T>& values : found.reals) {
        for (size_t i = 0; i < values.size(); ++i) {
          ASSERT_NEAR(values[i], (*wanted)[i], 1e-10) << "value " << i;
        }
        ++wanted;
      }
    });
  }

  const int width = GetParam(), count = kRows * width;
};

INSTANTIATE_TEST_SUITE_P(Widths, RowKernels, testing::Values(5, 401));

TEST_P(RowKernels, Normalize) {
  for (const int inner : {1, 3}) {
    for (const bool l1 : {false, true}) {
      Compare([&](Arrays& a, auto run) {
        const Vectors vectors{width, inner};
        T *x = a.Uniform(count), *dy = a.Uniform(count);
        T *y = a.Uniform(count), *dx = a.Uniform(count);
        T* norms = a.Uniform(kRows);
        run(NormalizeRows<T>{vectors, l1, 1e-6, 3, x, y, norms}, kRows);
        run(NormalizeDiffs<T>{vectors, l1, true, 3, x, norms, dy,
                              a.Uniform(kRows), dx},
            kRows);
      });
    }
  }
}

TEST_P(RowKernels, Margin) {
  for (const bool angle : {false, true}) {
    Compare([&](Arrays& a, auto run) {
      const Targets<T> targets = a.Labels(width);
      T* slopes = a.Uniform(kRows);
      run(ApplyMargin<T>{targets, angle, !angle, 0.4, 2,
                         a.Uniform(count, -2, 2), slopes},
          kRows);
      run(MarginDiffs<T>{targets, slopes, a.Uniform(count)}, kRows);
    });
  }
}

TEST_P(RowKernels, Smoothing) {
  for (const int inner : {1, 3}) {
    Compare([&](Arrays& a, auto run) {
      const Targets<T> targets = a.Labels(width, inner);
      run(TargetLeads<T>{targets, a.Uniform(count), a.Uniform(kRows)}, kRows);
      run(TargetLeadDiffs<T>{targets, 0.3, a.Uniform(count)}, kRows);
    });
  }
}

TEST_P(RowKernels, Pairs) {
  const int size = width, dim = 4;
  for (const bool triplet : {false, true}) {
    Compare([&](Arrays& a, auto run) {
      T *x = a.Uniform(size * dim), *products = a.Uniform(size * size);
      std::copy_n(x, dim, x + 3 * dim);  // A positive pair at distance 0.
      std::vector<int> classes(size);
      for (int i = 0; i < size; ++i) {
        classes[i] = i == 2 ? kIgnored : i % 3;
        for (int j = 0; j < size; ++j) {
          products[i * size + j] = std::inner_product(
              x + i * dim, x + (i + 1) * dim, x + j * dim, 0.);
        }
      }
      T* slopes = a.Uniform(size * size);
      Pinned<PairTerms<T>> terms(5);
      run(MinePairs<T>{triplet, 1.5, size, dim, a.Ints(classes), x, products,
                       slopes, terms.data()},
          terms.size());
      for (const auto& [pull, push, pulls, pushes] : terms) {
        a.reals.push_back({pull, push, T(pulls), T(pushes)});
      }
      run(WeighPairs<T>{size, 2, 0.3, 0.7, slopes, products}, 3);
    });
  }
}

TEST_P(RowKernels, Classifier) {
  Compare([&](Arrays& a, auto run) {
    T *table = a.Uniform(2 * count), *picked = a.Uniform(count);
    T *inverse_norms = a.Uniform(kRows), *scores = a.Uniform(count);
    run(PickRows<T>{width, table, nullptr, nullptr, a.Uniform(kRows)}, kRows);
    run(PickRows<T>{width, table, a.Ints({11, 0, 4, 5, 2, 9}), picked,
                    inverse_norms},
        kRows);
    run(MapColumns<T>{width, scores, a.Uniform(width), a.Uniform(width),
                      scores},
        kRows);
    run(ProjectRows<T>{width, picked, inverse_norms, a.Uniform(count)}, kRows);
  });
}

TEST_P(RowKernels, Summary) {
  Compare([&](Arrays& a, auto run) {
    const Targets<T> targets = a.Labels(3 * width);
    Pinned<Standing<T>> standings(kRows);
    for (int block = 0; block < 3; ++block) {
      run(RankTargets<T>{targets.set, block * width, width, targets.labels,
                         a.Uniform(count, -9, 9), standings.data()},
          kRows);
    }
    for (const auto& [target, rival, rest] : standings) {
      a.reals.push_back({target, rival, rest});
    }
  });
}

TEST_P(RowKernels, SampledUpdate) {
  for (const Method method :
       {Method::kSgd, Method::kNesterov, Method::kAdaGrad, Method::kRmsProp,
        Method::kAdaDelta, Method::kAdam}) {
    Compare([&](Arrays& a, auto run) {
      T* sums = a.Uniform(count);
      run(AddRows<T>{width, 4, a.Uniform(count), a.Ints({2, 4, 0, 5}), sums},
          4);
      run(SquareRows<T>{width, sums, a.Uniform(kRows)}, kRows);
      run(UpdateRows<T>{{method, 0.1, 0.9, 0.95, 1e-6, 0.5, 0.01, 0.02},
                        width,
                        a.Ints({11, 0, 4, 5, 2, 9}),
                        sums,
                        a.Uniform(2 * count),
                        a.Positive(2 * count),
                        a.Positive(2 * count)},
          kRows);
    });
  }
}

}  // namespace
}  // namespace kernels

#include "fork_kernels.hpp"
