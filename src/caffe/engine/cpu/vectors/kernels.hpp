// Defines CAFFE_VECTOR_KERNELS, from what the including file has defined:
//
//     Vector                  a register of floats
//     kAcross                 how many of them span a tile of a product
//     Read(from, count)       the first lanes, and zeros in the others
//     Write(values, to, count)
//     kBfloats                whether those two take bfloats, and there are
//                             Paired and AddProducts for them

#ifndef CAFFE_ENGINE_CPU_VECTORS_KERNELS_HPP_
#define CAFFE_ENGINE_CPU_VECTORS_KERNELS_HPP_

namespace caffe::engine {
namespace {

constexpr int kLanes = sizeof(Vector) / sizeof(float);

Vector AddProducts(Vector sum, Vector a, Vector b, float) {
  return sum + a * b;
}

Vector Rectify(Vector v, float slope) { return v < 0 ? v * slope : v; }

/// WithType, for the types that this file takes.
template <typename Body>
KERNELS_INLINE void WithLanesOf(Type type, const Body& body) {
  if constexpr (kBfloats) {
    if (type == Type::kBfloat) return body(Bfloat());
  }
  body(float());
}

/// Calls body(count as a constant), for a count from 1 to kMost.
template <int kMost, typename Body>
KERNELS_INLINE void WithCount(int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithCount<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

}  // namespace
}  // namespace caffe::engine

#include "correlation.hpp"
#include "panels.hpp"
#include "winograd_tiles.hpp"

namespace caffe::engine {

const VectorKernels CAFFE_VECTOR_KERNELS{
    Correlate<false>, Correlate<true>,        MultiplyPanel,
    PackRows,         winograd::ApplyToTiles, winograd::AdjointOfTiles};

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_VECTORS_KERNELS_HPP_
