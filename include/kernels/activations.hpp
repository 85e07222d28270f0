// The table of activations. Each row gives a function's value and its slope.
//
// The engine fuses any row with the BatchNorm and Scale before it, on both
// devices. A row whose name is no layer of Caffe's also becomes that layer.
// To add one, write its struct and list it in `Activations`. Use arithmetic and
// `?:` only, with the helpers here, so that the CPU's loops stay vectorized.

#ifndef KERNELS_ACTIVATIONS_HPP_
#define KERNELS_ACTIVATIONS_HPP_

#include <cmath>
#include <tuple>
#include <utility>

#include "kernels/compiler.hpp"
#include "kernels/exp.hpp"

#define KERNELS_FORMULA \
  template <typename T> \
  KERNELS_HOST_DEVICE KERNELS_INLINED static T

namespace kernels {

/// A row of the table, with the settings of a layer that has any.
struct Activation {
  int row = 0;
  float a = 1, b = 0;  ///< The default is a ReLU of slope 1: the identity.
};

namespace activations {

KERNELS_FORMULA Clamp(T x, T low, T high) {
  x = low > x ? low : x;
  return high < x ? high : x;
}

KERNELS_FORMULA Logistic(T x) {
  return 1 / (1 + Exp2(Clamp<T>(x * T(-M_LOG2E), -120, 120)));
}

/// The normal distribution's CDF. In float it is within 2e-7, by Abramowitz and
/// Stegun's formula 26.2.17.
KERNELS_FORMULA NormalCdf(T x) {
  if constexpr (sizeof(T) > sizeof(float)) return std::erfc(-x * M_SQRT1_2) / 2;
  const T t = 1 / (1 + 0.2316419f * std::abs(x));
  const T series =
      0.31938153f +
      t * (-0.356563782f +
           t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const T tail = 0.39894228f * ExpOfNegative(-x * x / 2) * t * series;
  return x < 0 ? tail : 1 - tail;
}

/// `a` is the slope below zero. As in Caffe, a NaN passes through.
struct ReLU {
  static constexpr char kName[] = "ReLU";
  KERNELS_FORMULA Value(T x, Activation p) {
    return (x < 0 ? 0 : x) + p.a * (x > 0 ? 0 : x);
  }
  KERNELS_FORMULA Slope(T x, Activation p) { return x > 0 ? 1 : p.a; }
};

/// From `a` to `b`.
struct Clip {
  static constexpr char kName[] = "Clip";
  KERNELS_FORMULA Value(T x, Activation p) { return Clamp<T>(x, p.a, p.b); }
  KERNELS_FORMULA Slope(T x, Activation p) {
    return (x >= p.a) & (x <= p.b) ? 1 : 0;
  }
};

struct Sigmoid {
  static constexpr char kName[] = "Sigmoid";
  KERNELS_FORMULA Value(T x, Activation) { return Logistic(x); }
  KERNELS_FORMULA Slope(T x, Activation) {
    return Logistic(x) * (1 - Logistic(x));
  }
};

/// `a` is beta.
struct Swish {
  static constexpr char kName[] = "Swish";
  KERNELS_FORMULA Value(T x, Activation p) { return x * Logistic(p.a * x); }
  KERNELS_FORMULA Slope(T x, Activation p) {
    const T gate = Logistic(p.a * x);
    return gate * (1 + p.a * x * (1 - gate));
  }
};

struct HardSigmoid {
  static constexpr char kName[] = "HardSigmoid";
  KERNELS_FORMULA Value(T x, Activation) {
    return Clamp<T>(x * T(1. / 6) + T(0.5), 0, 1);
  }
  KERNELS_FORMULA Slope(T x, Activation) {
    return std::abs(x) < 3 ? T(1. / 6) : 0;
  }
};

struct HardSwish {
  static constexpr char kName[] = "HardSwish";
  KERNELS_FORMULA Value(T x, Activation p) {
    return x * HardSigmoid::Value(x, p);
  }
  KERNELS_FORMULA Slope(T x, Activation p) {
    return HardSigmoid::Value(x, p) + x * HardSigmoid::Slope(x, p);
  }
};

struct GELU {
  static constexpr char kName[] = "GELU";
  KERNELS_FORMULA Value(T x, Activation) { return x * NormalCdf(x); }
  KERNELS_FORMULA Slope(T x, Activation) {
    return NormalCdf(x) + x * T(0.3989422804014327) * ExpOfNegative(-x * x / 2);
  }
};

/// GELU's approximation by tanh, where (1 + tanh(u)) / 2 = Logistic(2 u).
struct GELUTanh {
  static constexpr char kName[] = "GELUTanh";
  KERNELS_FORMULA Gate(T x) {
    return Logistic(T(1.5957691216057308) * x * (1 + T(0.044715) * x * x));
  }
  KERNELS_FORMULA Value(T x, Activation) { return x * Gate(x); }
  KERNELS_FORMULA Slope(T x, Activation) {
    const T gate = Gate(x),
            inner = T(1.5957691216057308) * (1 + T(3 * 0.044715) * x * x);
    return gate * (1 + x * inner * (1 - gate));
  }
};

using Activations = std::tuple<ReLU, Clip, Sigmoid, Swish, HardSigmoid,
                               HardSwish, GELU, GELUTanh>;

}  // namespace activations

constexpr int kActivations = std::tuple_size_v<activations::Activations>;
constexpr int kRelu = 0, kClip = 1;

/// Calls body(the struct of that row).
template <int kRow = 0, typename Body>
KERNELS_HOST_DEVICE KERNELS_INLINED void WithActivation(int row,
                                                        const Body& body) {
  if constexpr (kRow < kActivations) {
    if (row == kRow)
      return body(std::tuple_element_t<kRow, activations::Activations>());
    WithActivation<kRow + 1>(row, body);
  }
}

/// A row kernel on pieces of an array: out = f(x), or with `dy`, dy f'(x).
template <typename T>
struct Activate {
  static constexpr int kPiece = 2048;
  Activation activation;
  int count;
  const T *x, *dy;
  T* out;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int piece, Lanes lanes) const {
    const long at = long{piece} * kPiece;
    const int size = count - at < kPiece ? count - at : kPiece;
    WithActivation(activation.row, [&](auto f) {
      if (!dy)
        return lanes.For(
            size, [&](int i) { out[at + i] = f.Value(x[at + i], activation); });
      lanes.For(size, [&](int i) {
        out[at + i] = dy[at + i] * f.Slope(x[at + i], activation);
      });
    });
  }
};

}  // namespace kernels

#endif  // KERNELS_ACTIVATIONS_HPP_
