#ifndef KERNELS_CENTER_LOSS_DISTANCE_HPP_
#define KERNELS_CENTER_LOSS_DISTANCE_HPP_

#include <cmath>

#include "kernels/compiler.hpp"

// How far a feature x is from its center c: one policy for each distance, which
// the CPU and CUDA kernels share. A kernel adds up Term(t, x, c) along a row
// for each t below kTerms, and hands those sums to Pull and TwiceLoss. The
// row's residual is Pull times the Direction of x - c.
namespace kernels {

enum class Distance { kL2, kL1, kCosine };

struct L2 {
  using Residuals = L2;  // The first policy that has this Direction.
  static constexpr int kTerms = 1;

  template <typename T>
  KERNELS_HOST_DEVICE static T Term(int, T x, T c) {
    return (x - c) * (x - c);
  }
  template <typename T>
  KERNELS_HOST_DEVICE static T Pull(const T* sums, T margin) {
    if (margin == 0) return 1;
    const T distance = std::sqrt(sums[0]);
    return distance > margin ? 1 - margin / distance : 0;
  }
  template <typename T>
  KERNELS_HOST_DEVICE static T TwiceLoss(const T* sums, T pull) {
    return pull * pull * sums[0];
  }
  template <typename T>
  KERNELS_HOST_DEVICE static T Direction(T difference) {
    return difference;
  }
};

struct L1 {
  using Residuals = L1;
  static constexpr int kTerms = 1;

  template <typename T>
  KERNELS_HOST_DEVICE static T Term(int, T x, T c) {
    return std::abs(x - c);
  }
  template <typename T>
  KERNELS_HOST_DEVICE static T Pull(const T*, T) {
    return 1;
  }
  template <typename T>
  KERNELS_HOST_DEVICE static T TwiceLoss(const T* sums, T pull) {
    return 2 * pull * sums[0];
  }
  template <typename T>
  KERNELS_HOST_DEVICE static T Direction(T difference) {
    return (difference > 0) - (difference < 0);
  }
};

/// L2, but the pull is the share of the way from x to c at which their cosine
/// reaches the margin.
struct Cosine : L2 {
  static constexpr int kTerms = 4;

  template <typename T>
  KERNELS_HOST_DEVICE static T Term(int t, T x, T c) {
    return t == 0 ? (x - c) * (x - c) : t == 1 ? x * c : t == 2 ? x * x : c * c;
  }
  template <typename T>
  KERNELS_HOST_DEVICE static T Pull(const T* sums, T margin) {
    // A center at zero has no direction, and would never move without this.
    if (margin >= 1 || sums[3] == 0) return 1;
    const double center = std::sqrt(double{sums[3]}), along = sums[1] / center;
    const double across = std::sqrt(std::fmax(0.0, sums[2] - along * along));
    const double lack =
        margin * across / std::sqrt(1 - double{margin} * margin) - along;
    return lack > 0 ? lack / (lack + center) : 0;
  }
};

/// Calls work(policy), so that each kernel is compiled for one distance.
template <typename Work>
auto WithPolicy(Distance distance, Work work) {
  if (distance == Distance::kL1) return work(L1());
  if (distance == Distance::kCosine) return work(Cosine());
  return work(L2());
}

}  // namespace kernels

#endif  // KERNELS_CENTER_LOSS_DISTANCE_HPP_
