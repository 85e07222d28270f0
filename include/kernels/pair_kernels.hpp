#ifndef KERNELS_PAIR_KERNELS_HPP_
#define KERNELS_PAIR_KERNELS_HPP_

#include <cmath>

#include "kernels/center_loss/rule.hpp"

// The row kernels (rows.hpp) of pair_loss_layer.hpp. A row is an anchor.
namespace kernels {

/// What an anchor adds to the two means of the loss. A triplet is one term of
/// the first.
template <typename T>
struct PairTerms {
  T pull, push;
  int pulls, pushes;
};

/// Finds the anchor's terms, and for each pair the slope of its term divided by
/// its distance: 1 / d if it pulls, -1 / d if it pushes, and otherwise 0.
template <typename T>
struct MinePairs {
  bool triplet;
  T margin;
  int size, dim;
  const int* classes;  // Negative for a row that is ignored.
  const T *features, *products;
  T* slopes;
  PairTerms<T>* terms;

  KERNELS_HOST_DEVICE T Distance(int i, int j) const {
    const T lengths = products[i * size + i] + products[j * size + j];
    T squared = lengths - 2 * products[i * size + j];
    // The difference of products has lost its digits for a close pair.
    if (squared < T(1e-3) * lengths) {
      const T *a = features + i * dim, *b = features + j * dim;
      squared = 0;
      for (int k = 0; k < dim && i != j; ++k) {
        squared += (a[k] - b[k]) * (a[k] - b[k]);
      }
    }
    return std::sqrt(squared);
  }

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    T* d = slopes + row * size;
    lanes.For(size, [&](int j) { d[j] = Distance(row, j); });
    const int own = classes[row];
    const auto positive = [&](int j) {
      return (own >= 0) & (classes[j] == own) & (j != row);
    };
    const auto negative = [&](int j) {
      return (own >= 0) & (classes[j] >= 0) & (classes[j] != own);
    };
    const auto count = [&](auto chosen) {
      return lanes.Sum(size, [&](int j) { return chosen(j); });
    };
    const auto write_slopes = [&](auto sign) {
      lanes.For(size, [&](int j) { d[j] = d[j] > 0 ? sign(j) / d[j] : 0; });
    };

    PairTerms<T> found{};
    if (!triplet) {
      const auto near = [&](int j) { return negative(j) & (d[j] < margin); };
      found = {
          lanes.Sum(size, [&](int j) { return positive(j) * d[j]; }),
          lanes.Sum(size, [&](int j) { return near(j) * (margin - d[j]); }),
          count(positive), count(near)};
      write_slopes([&](int j) { return positive(j) - near(j); });
    } else {
      int farthest = -1, nearest = -1;
      if (count(positive) > 0 && count(negative) > 0) {
        // The largest sign * d, and the first pair that has it.
        const auto hardest = [&](auto chosen, T sign, int* index) {
          const T most = lanes.Max(size, [&](int j) {
            return chosen(j) ? sign * d[j] : T(-INFINITY);
          });
          *index = -lanes.Max(size, [&](int j) {
            return chosen(j) & (sign * d[j] == most) ? -j : -size;
          });
          return most;
        };
        found.pull = margin + hardest(positive, 1, &farthest);
        found.pull += hardest(negative, -1, &nearest);
        found.pulls = 1;
      }
      const int active = found.pull > 0;
      if (!active) found.pull = 0;
      write_slopes(
          [&](int j) { return active * ((j == farthest) - (j == nearest)); });
    }
    // Mining passes over NaN, but a feature that has diverged must show.
    found.pull += 0 * products[row * size + row];
    lanes.Once([&] { terms[row] = found; });
  }
};

/// The matrix whose product with the features is their gradient, from row
/// `first` on.
template <typename T>
struct WeighPairs {
  int size, first;
  T pull_weight, push_weight;
  const T* slopes;
  T* matrix;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const int i = first + row;
    T* out = matrix + row * size;
    const T sum = lanes.Sum(size, [&](int j) {
      const T slope = slopes[i * size + j] + slopes[j * size + i];
      return out[j] = -slope * (slope > 0 ? pull_weight : push_weight);
    });
    lanes.Once([&] { out[i] = -sum; });
  }
};

}  // namespace kernels

#endif  // KERNELS_PAIR_KERNELS_HPP_
