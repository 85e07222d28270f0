#ifndef KERNELS_CENTER_LOSS_RULE_HPP_
#define KERNELS_CENTER_LOSS_RULE_HPP_

#include "kernels/center_loss/distance.hpp"

// The scalar part of the rule in center_loss_layer.hpp, which the CPU and CUDA
// kernels share. Nothing in this folder knows Caffe's types.
namespace kernels {

constexpr int kIgnored = -1;
constexpr int kBadLabel = -2;

struct LabelSet {
  int classes;
  bool has_ignored;
  int ignored;

  /// A class, kIgnored or kBadLabel. The range test fails for NaN too.
  template <typename T>
  KERNELS_HOST_DEVICE int ClassOf(T label) const {
    if (has_ignored && label == static_cast<T>(ignored)) return kIgnored;
    if (!(label >= 0 && label < static_cast<T>(classes))) return kBadLabel;
    const int index = static_cast<int>(label);
    return index == label ? index : kBadLabel;
  }
};

/// Features of shape (outer, dim, inner), with one label for each row.
template <typename T>
struct Batch {
  const T* features;
  const T* labels;
  int outer, dim, inner;
  const T* weights = nullptr;  // One for each row, or null for ones.

  KERNELS_HOST_DEVICE int rows() const { return outer * inner; }
};

/// What Forward finds.
struct Totals {
  double twice_loss;  // Before Z. Not finite if any residual is not.
  double pull;        // Sum of p.
  int valid;          // Rows not ignored.
  int bad;            // Rows with a bad label or weight.

  KERNELS_HOST_DEVICE void Add(const Totals& other) {
    twice_loss += other.twice_loss;
    pull += other.pull;
    valid += other.valid;
    bad += other.bad;
  }
};

/// What a row gives to the gradient and to the step of its center.
template <typename T>
struct Weights {
  T weight;      // w
  T pull;        // w p
  bool waiting;  // Its center is zero, and moves to the mean of its rows.

  template <typename Policy>
  KERNELS_HOST_DEVICE T Residual(T difference) const {
    return pull * Policy::Direction(difference);
  }
  template <typename Policy>
  KERNELS_HOST_DEVICE T Step(T difference) const {
    return Residual<Policy>(difference) + (waiting ? weight : 0) * difference;
  }
};

/// False for NaN too.
template <typename T>
KERNELS_HOST_DEVICE bool IsRowWeight(T weight) {
  return weight >= 0 && weight < T(INFINITY);
}

template <typename T>
struct Rule {
  LabelSet labels;
  T alpha;
  T margin;
  bool first_batch;
  Distance distance = Distance::kL2;

  /// Weighs a row that is not ignored, and adds it to the totals.
  template <typename Policy>
  KERNELS_HOST_DEVICE Weights<T> Weigh(const T* sums, T weight, bool waiting,
                                       Totals* totals) const {
    const T pull = waiting ? 0 : Policy::Pull(sums, margin);
    // 0 * inf and 0 * NaN are NaN, so no diverged row goes unnoticed.
    totals->twice_loss += weight * Policy::TwiceLoss(sums, pull);
    totals->pull += pull;
    totals->valid += 1;
    totals->bad += !IsRowWeight(weight);
    return {weight, weight * pull, waiting};
  }

  /// What multiplies a class's residual sum, given the sum of its rows'
  /// weights. A center that is waiting for its first batch is zero, so it moves
  /// to the mean. It waits on if the weights are too small to divide by.
  KERNELS_HOST_DEVICE T Rate(T count, bool waiting) const {
    if (waiting) return count > T(1e-30) ? 1 / count : 0;
    return alpha / (1 + count);
  }
};

}  // namespace kernels

#endif  // KERNELS_CENTER_LOSS_RULE_HPP_
