#ifndef CENTERLOSS_RULE_HPP_
#define CENTERLOSS_RULE_HPP_

#include <cmath>

#ifdef __CUDACC__
#define CENTERLOSS_SHARED __host__ __device__ inline
#else
#define CENTERLOSS_SHARED inline
#endif

// The scalar part of the rule in center_loss_layer.hpp, which the CPU and CUDA
// kernels share. Nothing in this folder knows Caffe's types.
namespace centerloss {

constexpr int kIgnored = -1;
constexpr int kBadLabel = -2;

struct LabelSet {
  int classes;
  bool has_ignored;
  int ignored;

  /// A class, kIgnored or kBadLabel. The range test fails for NaN too.
  template <typename T>
  CENTERLOSS_SHARED int ClassOf(T label) const {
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

  CENTERLOSS_SHARED int rows() const { return outer * inner; }
};

/// What Forward finds.
struct Totals {
  double squared;  // Sum of |p e|^2. Not finite if any residual is not.
  double pull;     // Sum of p.
  int valid;       // Rows not ignored.
  int bad;         // Rows with a bad label.

  CENTERLOSS_SHARED void Add(const Totals& other) {
    squared += other.squared;
    pull += other.pull;
    valid += other.valid;
    bad += other.bad;
  }
};

/// The share of its residual that a row gives to the loss and the gradient
/// (pull), and to the step of its center.
template <typename T>
struct Weights {
  T pull, step;
};

template <typename T>
struct Rule {
  LabelSet labels;
  T alpha;
  T margin;
  bool first_batch;

  /// Weighs a row that is not ignored, and adds it to the totals.
  CENTERLOSS_SHARED Weights<T> Weigh(T squared, bool waiting,
                                     Totals* totals) const {
    T pull = waiting ? 0 : 1;
    if (!waiting && margin > 0) {
      const T distance = std::sqrt(squared);
      pull = distance > margin ? 1 - margin / distance : 0;
    }
    // 0 * inf and 0 * NaN are NaN, so no diverged row goes unnoticed.
    totals->squared += pull * pull * squared;
    totals->pull += pull;
    totals->valid += 1;
    return {pull, waiting ? 1 : pull};
  }

  /// What multiplies a class's residual sum. A center that is waiting for its
  /// first batch is zero, so it moves to the mean.
  CENTERLOSS_SHARED T Rate(T count, bool waiting) const {
    return waiting ? 1 / count : alpha / (1 + count);
  }
};

}  // namespace centerloss

#endif  // CENTERLOSS_RULE_HPP_
