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

/// Applies scalar code to each lane, which the compiler makes vector code of.
template <int kCount, typename Formula>
KERNELS_INLINE void EachLane(Vector (&vectors)[kCount],
                             const Vector (&settings)[kCount],
                             const Formula& formula) {
  constexpr int kAll = kCount * kLanes;
  float* values = reinterpret_cast<float*>(vectors);
  const float* own = reinterpret_cast<const float*>(settings);
#pragma omp simd simdlen(kAll)
  for (int i = 0; i < kAll; ++i) values[i] = formula(values[i], own[i]);
}

[[gnu::noinline]] void ActivateAll(kernels::Activation p, Vector* vectors,
                                   int count) {
  float* values = reinterpret_cast<float*>(vectors);
  kernels::WithActivation(p.row, [=](auto f) {
#pragma omp simd
    for (int i = 0; i < count * kLanes; ++i) values[i] = f.Value(values[i], p);
  });
}

/// `each` calls its argument on each of kCount vectors. A ReLU or Clip leaves
/// them in their registers. The others are compiled once, and go through the
/// stack.
template <int kCount, typename Each>
KERNELS_INLINE void Activate(kernels::Activation p, const Each& each) {
  if (p.row == kernels::kRelu) {
    if (p.a != 1)
      each([&](Vector& v) KERNELS_INLINED { v = v < 0 ? v * p.a : v; });
    return;
  }
  if (p.row == kernels::kClip) {
    return each([&](Vector& v) KERNELS_INLINED {
      v = p.a > v ? p.a : v;
      v = p.b < v ? p.b : v;
    });
  }
  Vector vectors[kCount], *next = vectors;
  each([&](Vector& v) KERNELS_INLINED { *next++ = v; });
  ActivateAll(p, next = vectors, kCount);
  each([&](Vector& v) KERNELS_INLINED { v = *next++; });
}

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

#include "channel_lines.hpp"
#include "correlation.hpp"
#include "panels.hpp"
#include "winograd_tiles.hpp"

namespace caffe::engine {

const VectorKernels CAFFE_VECTOR_KERNELS{SumMoments,
                                         MapLines,
                                         LineGradients,
                                         Correlate<false>,
                                         Correlate<true>,
                                         MultiplyPanel,
                                         PackRows,
                                         winograd::ApplyToTiles,
                                         winograd::AdjointOfTiles};

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_VECTORS_KERNELS_HPP_
