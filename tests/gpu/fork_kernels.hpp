// The cases of kernels/fork_kernels.hpp, for the end of test_row_kernels.cpp.
// tests/layer/test_fork_layers.py holds the CPU's results to a float64
// reference.
namespace kernels {
namespace {

/// Room among the compared arrays for a struct of reals for each row.
template <typename Record>
Record* Records(Arrays& a) {
  return reinterpret_cast<Record*>(
      a.Uniform(kRows * sizeof(Record) / sizeof(T)));
}

TEST_P(RowKernels, Constraints) {
  for (const bool in_place : {false, true}) {
    Compare([&](Arrays& a, auto run) {
      T *w = a.Uniform(count), *scale = a.Uniform(count);
      run(UnitRows<T>{width, 0.1, 0.2, w, in_place ? w : a.Uniform(count)},
          kRows);
      run(ClampRows<T>{width, -0.3, 0.5, scale,
                       in_place ? scale : a.Uniform(count)},
          kRows);
    });
  }
}

TEST_P(RowKernels, Permutations) {
  for (const bool either : {false, true}) {
    Compare([&](Arrays& a, auto run) {
      const T* x = a.Uniform(count);
      run(FlipLines<T>{3, width, either, !either, x, a.Uniform(count)}, kRows);
      run(ShuffleChannels<T>{kRows, 2 + either, width, x, a.Uniform(count)},
          kRows);
    });
  }
}

TEST_P(RowKernels, SphereFace) {
  constexpr int kClasses = 7;
  for (const int multiple : {1, 2, 3, 4}) {
    Compare([&](Arrays& a, auto run) {
      const LabelledRows<T> in{a.Labels(kClasses), width, a.Uniform(count),
                               a.Uniform(kClasses * width)};
      auto* shares = Records<SphereShares<T>>(a);
      // Scores as long as the features give angles in every sector.
      const T length = std::sqrt(width / 3.0);
      T* scores = a.Uniform(kRows * kClasses, -length, length);
      run(SphereMargin<T>{in, multiple, 0.5, scores, shares}, kRows);
      run(SphereDiffs<T>{in, shares, a.Uniform(kRows * kClasses),
                         a.Uniform(count)},
          kRows);
    });
  }
}

TEST_P(RowKernels, SharedCenters) {
  for (const bool cosine : {false, true}) {
    Compare([&](Arrays& a, auto run) {
      const LabelledRows<T> in{a.Labels(width), width, a.Uniform(count),
                               a.Uniform(width * width)};
      const T* gammas = a.Positive(width);
      auto* pulls = Records<SharedPull<T>>(a);
      run(SharedPulls<T>{in, cosine, 0.6, gammas, pulls}, kRows);
      run(SharedPullDiffs<T>{in, 0.3, gammas, pulls, a.Uniform(count)}, kRows);
      run(OwnGammaDiffs<T>{in.targets, kRows, pulls, gammas, a.Uniform(width)},
          kRows);
      run(CommonGammaDiffs<T>{width, kRows, 1e-5, pulls, gammas,
                              a.Uniform(width)},
          1);
    });
  }
}

}  // namespace
}  // namespace kernels
