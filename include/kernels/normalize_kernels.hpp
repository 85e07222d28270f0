#ifndef KERNELS_NORMALIZE_KERNELS_HPP_
#define KERNELS_NORMALIZE_KERNELS_HPP_

#include <cmath>

#include "kernels/center_loss/rule.hpp"

// The row kernels (rows.hpp) of normalize_layer.hpp.
namespace kernels {

/// The vectors of an array of shape (outer, dim, inner), along its middle axis.
struct Vectors {
  int dim, inner;

  /// Calls use(at), where at(i) is the place of the row's value i.
  template <typename Use>
  KERNELS_HOST_DEVICE void Visit(int row, Use use) const {
    const int stride = inner;
    const long start = long{row} / inner * dim * inner + row % inner;
    if (inner == 1) {  // Compiled apart, so that it is vectorized.
      use([=](int i) { return start + i; });
    } else {
      use([=](int i) { return start + i * stride; });
    }
  }
};

template <typename T>
struct NormalizeRows {
  Vectors vectors;
  bool l1;
  T eps, coeff;
  const T* x;
  T *y, *norms;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    vectors.Visit(row, [&](auto at) {
      const T sum = eps + lanes.Sum(vectors.dim, [&](int i) {
        const T value = x[at(i)];
        return l1 ? std::abs(value) : value * value;
      });
      const T norm = l1 ? sum : std::sqrt(sum);
      const T factor = norm == 0 ? 0 : coeff / norm;
      lanes.For(vectors.dim, [&](int i) { y[at(i)] = factor * x[at(i)]; });
      lanes.Once([&] { norms[row] = norm; });
    });
  }
};

template <typename T>
struct NormalizeDiffs {
  Vectors vectors;
  bool l1, divide;
  T coeff;
  const T *x, *norms, *dy;
  const T* norm_diffs;  // May be null.
  T* dx;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const T inverse = norms[row] == 0 ? 0 : 1 / norms[row];
    const T direct = divide ? coeff * inverse : coeff;
    vectors.Visit(row, [&](auto at) {
      const T along = inverse * lanes.Sum(vectors.dim, [&](int i) {
        return x[at(i)] * dy[at(i)];
      });
      const T radial = (norm_diffs ? norm_diffs[row] : 0) - direct * along;
      lanes.For(vectors.dim, [&](int i) {
        const T unit = inverse * x[at(i)];
        const T norm_slope = l1 ? T((unit > 0) - (unit < 0)) : unit;
        dx[at(i)] = direct * dy[at(i)] + radial * norm_slope;
      });
    });
  }
};

}  // namespace kernels

#endif  // KERNELS_NORMALIZE_KERNELS_HPP_
