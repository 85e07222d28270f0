#ifndef KERNELS_CLASSIFIER_KERNELS_HPP_
#define KERNELS_CLASSIFIER_KERNELS_HPP_

#include <cmath>
#include <type_traits>

#include "kernels/center_loss/rule.hpp"
#include "kernels/update_rule.hpp"

#ifndef __CUDACC__
#include "kernels/exp.hpp"
#endif

// The row kernels (rows.hpp) of classifier_layer.hpp and sampled_rows.hpp.
namespace kernels {

/// Copies the table's rows of these classes, or with no `classes` reads it as
/// it is. `inverse_norms` may be null.
template <typename T>
struct PickRows {
  int dim;
  const T* table;
  const int* classes;
  T *picked, *inverse_norms;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const T* w = table + long{classes ? classes[row] : row} * dim;
    if (classes)
      lanes.For(dim, [&](int k) { picked[long{row} * dim + k] = w[k]; });
    if (!inverse_norms) return;
    const T squared = lanes.Sum(dim, [&](int k) { return w[k] * w[k]; });
    lanes.Once([&] { inverse_norms[row] = 1 / std::sqrt(squared + T(1e-12)); });
  }
};

/// to = from * factors + shifts, by column. Either of those two may be null.
template <typename T>
struct MapColumns {
  int columns;
  const T *from, *factors, *shifts;
  T* to;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const T* in = from + long{row} * columns;
    T* out = to + long{row} * columns;
    if (factors) {
      lanes.For(columns, [&](int j) { out[j] = in[j] * factors[j]; });
      in = out;
    }
    if (shifts) lanes.For(columns, [&](int j) { out[j] = in[j] + shifts[j]; });
  }
};

/// A row's scores so far: its target's, the best other, and the sum over the
/// others of exp(score - rival).
template <typename T>
struct Standing {
  T target, rival, rest;
};

/// Brings the standings up to date with the scores of classes `first` and on.
template <typename T>
struct RankTargets {
  LabelSet set;
  int first, columns;
  const T *labels, *scores;
  Standing<T>* standings;

  KERNELS_HOST_DEVICE static T Exp(T x) {
#ifndef __CUDACC__
    if constexpr (std::is_same_v<T, float>) return ExpOfNegative(x);
#endif
    return std::exp(x);
  }

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const int target = set.ClassOf(labels[row]) - first;
    const T* z = scores + long{row} * columns;
    constexpr T kNone = -1e30;
    Standing<T> now = first ? standings[row] : Standing<T>{0, kNone, 0};
    const auto other = [&](int j) { return j == target ? kNone : z[j]; };
    const T best = lanes.Max(columns, other);
    if (best > now.rival) {
      now.rest *= std::exp(now.rival - best);
      now.rival = best;
    }
    now.rest +=
        lanes.Sum(columns, [&](int j) { return Exp(other(j) - now.rival); });
    if (target >= 0 && target < columns) now.target = z[target];
    lanes.Once([&] { standings[row] = now; });
  }
};

/// Takes from each gradient its part along the row, whose length has no effect.
template <typename T>
struct ProjectRows {
  int dim;
  const T *rows, *inverse_norms;
  T* gradients;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const T* w = rows + long{row} * dim;
    T* g = gradients + long{row} * dim;
    const T along = lanes.Sum(dim, [&](int k) { return w[k] * g[k]; }) *
                    inverse_norms[row] * inverse_norms[row];
    lanes.For(dim, [&](int k) { g[k] -= along * w[k]; });
  }
};

/// Adds each row to its slot, which with no `slots` is its own number. Slots
/// from `used` on hold nothing yet. No two rows may share a slot.
template <typename T>
struct AddRows {
  int dim, used;
  const T* rows;
  const int* slots;
  T* sums;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const int slot = slots ? slots[row] : row;
    const T* in = rows + long{row} * dim;
    T* sum = sums + long{slot} * dim;
    if (slot < used) return lanes.For(dim, [&](int k) { sum[k] += in[k]; });
    lanes.For(dim, [&](int k) { sum[k] = in[k]; });
  }
};

template <typename T>
struct SquareRows {
  int dim;
  const T* rows;
  T* squares;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const T* g = rows + long{row} * dim;
    const T squared = lanes.Sum(dim, [&](int k) { return g[k] * g[k]; });
    lanes.Once([&] { squares[row] = squared; });
  }
};

/// The solver's update, for the rows of these classes.
template <typename T>
struct UpdateRows {
  UpdateRule<T> rule;
  int dim;
  const int* classes;
  const T* gradients;
  T *table, *history, *second_history;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const long start = long{classes[row]} * dim;
    const T* gradient = gradients + long{row} * dim;
    rule.Apply(table, history, second_history, [&](auto update) {
      lanes.For(dim, [&](int k) { update(start + k, gradient[k]); });
    });
  }
};

}  // namespace kernels

#endif  // KERNELS_CLASSIFIER_KERNELS_HPP_
