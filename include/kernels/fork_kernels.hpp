#ifndef KERNELS_FORK_KERNELS_HPP_
#define KERNELS_FORK_KERNELS_HPP_

#include <cmath>

#include "kernels/center_loss/distance.hpp"
#include "kernels/target_kernels.hpp"

// The row kernels (kernels/rows.hpp) of the layers in this folder.
namespace kernels {

/// to = from / (sqrt(sum from^2 + inside) + outside), perhaps in place.
template <typename T>
struct UnitRows {
  int dim;
  T inside, outside;
  const T* from;
  T* to;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const T* w = from + long{row} * dim;
    T* unit = to + long{row} * dim;
    const T squares = lanes.Sum(dim, [&](int i) { return w[i] * w[i]; });
    const T length = std::sqrt(squares + inside) + outside;
    const T factor = length == 0 ? 0 : 1 / length;
    lanes.For(dim, [&](int i) { unit[i] = factor * w[i]; });
  }
};

template <typename T>
struct ClampRows {
  int dim;
  T low, high;
  const T* from;
  T* to;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const long start = long{row} * dim;
    lanes.For(dim, [&](int i) {
      const T raised = from[start + i] < low ? low : from[start + i];
      to[start + i] = raised > high ? high : raised;
    });
  }
};

/// A row is one line of a picture.
template <typename T>
struct FlipLines {
  int height, width;
  bool flip_height, flip_width;
  const T* from;
  T* to;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const int source = flip_height ? row + height - 1 - row % height * 2 : row;
    const T* in = from + long{source} * width;
    T* out = to + long{row} * width;
    lanes.For(width,
              [&](int i) { out[i] = in[flip_width ? width - 1 - i : i]; });
  }
};

/// A row is one channel of a sample.
template <typename T>
struct ShuffleChannels {
  int channels, groups, area;
  const T* from;
  T* to;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const int c = row % channels;
    const int source = row - c + c % groups * (channels / groups) + c / groups;
    const T* in = from + long{source} * area;
    T* out = to + long{row} * area;
    lanes.For(area, [&](int i) { out[i] = in[i]; });
  }
};

/// Features, and the row of a table that each one's label names.
template <typename T>
struct LabelledRows {
  Targets<T> targets;
  int dim;
  const T *features, *table;

  KERNELS_HOST_DEVICE const T* Feature(int row) const {
    return features + long{row} * dim;
  }
  KERNELS_HOST_DEVICE const T* Weights(int row) const {
    return table + long{targets.Of(row)} * dim;
  }
};

/// What the margin adds to a feature's gradient, for each unit of the target's:
/// these shares of its class's weights and of the feature.
template <typename T>
struct SphereShares {
  T weights, feature;
};

/// Changes each target's score from x . W to SphereFace's.
template <typename T>
struct SphereMargin {
  LabelledRows<T> in;
  int multiple;
  double lambda;
  T* scores;
  SphereShares<T>* shares;

  KERNELS_HOST_DEVICE T Shift(double score, double length,
                              SphereShares<T>* share) const {
    constexpr double kPi = 3.14159265358979323846;
    const double cosine = std::fmin(std::fmax(score / length, -1.0), 1.0);
    // Chebyshev's recurrence gives cos(m theta), and a slope with no pole at 0.
    double before = 1, value = cosine, slope_before = 0, slope = 1;
    for (int m = 1; m < multiple; ++m) {
      const double next = 2 * cosine * value - before;
      const double next_slope = 2 * (value + cosine * slope) - slope_before;
      before = value, value = next, slope_before = slope, slope = next_slope;
    }
    const int k = std::fmin(multiple * std::acos(cosine) / kPi, multiple - 1.0);
    const double sign = k % 2 ? -1 : 1, psi = sign * value - 2 * k;
    const double a = sign * slope, b = (psi - a * cosine) / length;
    const double root = std::sqrt(a * a + b * b);
    *share = {T((a / root - 1) / (1 + lambda)), T(b / root / (1 + lambda))};
    return (length * psi + lambda * score) / (1 + lambda);
  }

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const T* x = in.Feature(row);
    const T squares = lanes.Sum(in.dim, [&](int i) { return x[i] * x[i]; });
    lanes.Once([&] {
      shares[row] = {0, 0};
      if (in.targets.Of(row) < 0 || squares == 0) return;
      T& score = scores[in.targets.At(row, in.targets.Of(row))];
      score = Shift(score, std::sqrt(double{squares}), &shares[row]);
    });
  }
};

/// Adds the margin's part to the gradient of a plain inner product.
template <typename T>
struct SphereDiffs {
  LabelledRows<T> in;
  const SphereShares<T>* shares;
  const T* score_diffs;
  T* diffs;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    if (in.targets.Of(row) < 0) return;
    const T g = score_diffs[in.targets.At(row, in.targets.Of(row))];
    const T of_w = g * shares[row].weights, of_x = g * shares[row].feature;
    const T *x = in.Feature(row), *w = in.Weights(row);
    T* dx = diffs + long{row} * in.dim;
    lanes.For(in.dim, [&](int i) { dx[i] += of_w * w[i] + of_x * x[i]; });
  }
};

/// What a row's center does to it, and its feature's length along that center.
template <typename T>
struct SharedPull {
  T pull, twice_loss, along;
};

template <typename T>
struct SharedPulls {
  LabelledRows<T> in;
  bool cosine;
  T margin;
  const T* gammas;
  SharedPull<T>* pulls;

  template <typename Policy, typename Lanes>
  KERNELS_HOST_DEVICE SharedPull<T> BatchStatistics(int row,
                                                    Lanes lanes) const {
    const T *x = in.Feature(row), *w = in.Weights(row);
    const T gamma = gammas[in.targets.Of(row)];
    T sums[Policy::kTerms];
    for (int t = 0; t < Policy::kTerms; ++t) {
      sums[t] = lanes.Sum(
          in.dim, [&](int i) { return Policy::Term(t, x[i], gamma * w[i]); });
    }
    const T pull = Policy::Pull(sums, margin);
    return {pull, Policy::TwiceLoss(sums, pull),
            lanes.Sum(in.dim, [&](int i) { return x[i] * w[i]; })};
  }

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    SharedPull<T> found{};
    if (in.targets.Of(row) >= 0) {
      found = cosine ? BatchStatistics<Cosine>(row, lanes)
                     : BatchStatistics<L2>(row, lanes);
    }
    lanes.Once([&] { pulls[row] = found; });
  }
};

template <typename T>
struct SharedPullDiffs {
  LabelledRows<T> in;
  T scale;
  const T* gammas;
  const SharedPull<T>* pulls;
  T* diffs;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    T* dx = diffs + long{row} * in.dim;
    const int label = in.targets.Of(row);
    if (label < 0) return lanes.For(in.dim, [&](int i) { dx[i] = 0; });
    const T *x = in.Feature(row), *w = in.Weights(row);
    const T factor = scale * pulls[row].pull, gamma = gammas[label];
    lanes.For(in.dim, [&](int i) { dx[i] = factor * (x[i] - gamma * w[i]); });
  }
};

/// Adds gamma less the mean `along` of its class. The class's first row does
/// so.
template <typename T>
struct OwnGammaDiffs {
  Targets<T> targets;
  int rows;
  const SharedPull<T>* pulls;
  const T* gammas;
  T* diffs;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const int label = targets.Of(row);
    const auto alike = [&](int i) { return T(targets.labels[i] == T(label)); };
    if (label < 0 || lanes.Sum(row, alike) > 0) return;
    const T count = lanes.Sum(rows, alike);
    const T sum =
        lanes.Sum(rows, [&](int i) { return alike(i) * pulls[i].along; });
    lanes.Once([&] { diffs[label] += gammas[label] - sum / count; });
  }
};

/// Adds gamma less the batch's mean `along`, weighted by the pulls. One row.
template <typename T>
struct CommonGammaDiffs {
  int classes, rows;
  T eps;
  const SharedPull<T>* pulls;
  const T* gammas;
  T* diffs;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int, Lanes lanes) const {
    const T weight =
        eps + lanes.Sum(rows, [&](int i) { return pulls[i].pull; });
    const T sum =
        lanes.Sum(rows, [&](int i) { return pulls[i].pull * pulls[i].along; });
    const T mean = weight == 0 ? 0 : sum / weight;
    lanes.For(classes, [&](int j) { diffs[j] += gammas[j] - mean; });
  }
};

}  // namespace kernels

#define KERNELS_FORK_KERNELS(Run)          \
  KERNELS_ROW_KERNEL(Run, UnitRows)        \
  KERNELS_ROW_KERNEL(Run, ClampRows)       \
  KERNELS_ROW_KERNEL(Run, FlipLines)       \
  KERNELS_ROW_KERNEL(Run, ShuffleChannels) \
  KERNELS_ROW_KERNEL(Run, SphereMargin)    \
  KERNELS_ROW_KERNEL(Run, SphereDiffs)     \
  KERNELS_ROW_KERNEL(Run, SharedPulls)     \
  KERNELS_ROW_KERNEL(Run, SharedPullDiffs) \
  KERNELS_ROW_KERNEL(Run, OwnGammaDiffs)   \
  KERNELS_ROW_KERNEL(Run, CommonGammaDiffs)

#endif  // KERNELS_FORK_KERNELS_HPP_
