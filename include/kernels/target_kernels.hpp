#ifndef KERNELS_TARGET_KERNELS_HPP_
#define KERNELS_TARGET_KERNELS_HPP_

#include <cmath>

#include "kernels/center_loss/rule.hpp"

// Row kernels (rows.hpp) that treat the score of a row's own class apart: those
// of margin_layer.hpp and smoothed_softmax_loss_layer.hpp.
namespace kernels {

/// The labels of scores of shape (outer, classes, inner).
template <typename T>
struct Targets {
  LabelSet set;
  const T* labels;
  int inner;

  /// Negative for a row that is ignored.
  KERNELS_HOST_DEVICE int Of(int row) const { return set.ClassOf(labels[row]); }
  KERNELS_HOST_DEVICE long At(int row, int column) const {
    return (long{row} / inner * set.classes + column) * inner + row % inner;
  }
};

template <typename T>
struct ApplyMargin {
  Targets<T> targets;
  bool angle, only_above;
  T margin, scale;
  T *scores, *slopes;

  /// What a cosine becomes.
  KERNELS_HOST_DEVICE T Shift(T cosine, T* slope) const {
    if (only_above && cosine <= margin) return cosine;
    if (!angle) return cosine - margin;
    const T cos_m = std::cos(margin), sin_m = std::sin(margin);
    // Past pi, cos(theta + m) would rise again and reward the worst rows.
    if (cosine <= -cos_m) return cosine - margin * sin_m;
    // Rounding can put a cosine above 1, where no angle is left to shrink.
    const T sine = cosine < 1 ? std::sqrt((1 - cosine) * (1 + cosine)) : 0;
    *slope = sine > 0 ? cos_m + cosine * sin_m / sine : cos_m;
    return cosine * cos_m - sine * sin_m;
  }

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    lanes.Once([&] {
      slopes[row] = 1;
      if (targets.Of(row) < 0) return;
      T& score = scores[targets.At(row, targets.Of(row))];
      score = scale * Shift(score / scale, &slopes[row]);
    });
  }
};

template <typename T>
struct MarginDiffs {
  Targets<T> targets;
  const T* slopes;
  T* diffs;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    if (targets.Of(row) < 0) return;
    lanes.Once([&] { diffs[targets.At(row, targets.Of(row))] *= slopes[row]; });
  }
};

/// How far each target's score is above the mean of its row.
template <typename T>
struct TargetLeads {
  Targets<T> targets;
  const T* scores;
  T* leads;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const int target = targets.Of(row), classes = targets.set.classes;
    if (target < 0) return lanes.Once([&] { leads[row] = 0; });
    const T* z = scores + targets.At(row, 0);
    const long stride = targets.inner;
    const T sum = lanes.Sum(classes, [&](int j) { return z[j * stride]; });
    lanes.Once([&] { leads[row] = z[target * stride] - sum / classes; });
  }
};

/// Adds the gradient of `weight` times each lead.
template <typename T>
struct TargetLeadDiffs {
  Targets<T> targets;
  T weight;
  T* diffs;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const int target = targets.Of(row), classes = targets.set.classes;
    if (target < 0) return;
    T* dz = diffs + targets.At(row, 0);
    const long stride = targets.inner;
    const T share = weight / classes;
    lanes.For(classes,
              [&](int j) { dz[j * stride] += weight * (j == target) - share; });
  }
};

}  // namespace kernels

#endif  // KERNELS_TARGET_KERNELS_HPP_
