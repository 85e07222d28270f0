#include "caffe/engines/winograd_transform.hpp"

#include <algorithm>

#include "caffe/engines/parallel.hpp"
#include "caffe/util/simd.hpp"

namespace caffe::engines {
namespace {

using Geometry = WinogradTransform::Geometry;
using Role = WinogradTransform::Role;
constexpr int kBlock = WinogradTransform::kBlock;
constexpr int kStep = WinogradTransform::kStep;

constexpr int Side(int kernel) { return kernel + kStep - 1; }

constexpr int Window(Role role, int kernel) {
  if (role == Role::kInput) return Side(kernel);
  return role == Role::kFilter ? kernel : kStep;
}

struct Matrix {
  float at[Side(5)][Side(5)];
};

/// Toom-Cook's construction. The last point is at infinity; the others are near
/// 1 and near each other's reciprocals, which keeps the rounding error small.
constexpr Matrix MatrixFor(Role role, int kernel) {
  constexpr double kFor3[] = {0, 0.625, -0.625, 1.5, -1.5};
  constexpr double kFor5[] = {0, 1, -1, 0.5, -0.5, 2, -2};
  const double* points = kernel == 3 ? kFor3 : kFor5;
  const int finite = Side(kernel) - 1, window = Window(role, kernel);
  Matrix matrix{};
  for (int i = 0; i <= finite; ++i) {
    // The polynomial whose roots are the other points, and its value at this.
    double polynomial[Side(5)] = {1};
    double value = 1;
    for (int k = 0; k < finite; ++k) {
      if (k == i) continue;
      for (int j = finite; j >= 0; --j) {
        polynomial[j] = (j ? polynomial[j - 1] : 0) - points[k] * polynomial[j];
      }
      if (i < finite) value *= points[i] - points[k];
    }
    double power = role == Role::kFilter ? 1 / value : 1;
    for (int j = 0; j < window; ++j) {
      if (role == Role::kInput) {
        matrix.at[i][j] = polynomial[j];
      } else if (i == finite) {
        matrix.at[i][j] = j == window - 1;
      } else {
        matrix.at[i][j] = power;
        power *= points[i];
      }
    }
  }
  return matrix;
}

/// out = M in or M' in, for a block of channels. Unrolling drops M's zeros.
template <Role kRole, int kKernel, bool kAdjoint, bool kAdd = false>
CAFFE_INLINE void Multiply(const float* in, int64_t in_stride, float* out,
                           int64_t out_stride) {
  constexpr Matrix kMatrix = MatrixFor(kRole, kKernel);
  constexpr int kIn = kAdjoint ? Side(kKernel) : Window(kRole, kKernel);
  constexpr int kOut = kAdjoint ? Window(kRole, kKernel) : Side(kKernel);
#pragma GCC ivdep
  for (int c = 0; c < kBlock; ++c) {
    float values[kIn];
#pragma GCC unroll 8
    for (int j = 0; j < kIn; ++j) values[j] = in[j * in_stride + c];
#pragma GCC unroll 8
    for (int i = 0; i < kOut; ++i) {
      float sum = kAdd ? out[i * out_stride + c] : -0.f;
#pragma GCC unroll 8
      for (int j = 0; j < kIn; ++j) {
        const float factor = kAdjoint ? kMatrix.at[j][i] : kMatrix.at[i][j];
        if (factor != 0) sum += factor * values[j];
      }
      out[i * out_stride + c] = sum;
    }
  }
}

using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));

CAFFE_INLINE void Transpose(Eight (&v)[8]) {
  using Order = int __attribute__((vector_size(32)));
  Eight a[8], b[8];
  for (int i = 0; i < 8; i += 2) {
    a[i] = __builtin_shuffle(v[i], v[i + 1], Order{0, 8, 1, 9, 4, 12, 5, 13});
    a[i + 1] =
        __builtin_shuffle(v[i], v[i + 1], Order{2, 10, 3, 11, 6, 14, 7, 15});
  }
  for (int i = 0; i < 4; ++i) {
    const int k = i / 2 * 4 + i % 2;
    b[2 * i] =
        __builtin_shuffle(a[k], a[k + 2], Order{0, 1, 8, 9, 4, 5, 12, 13});
    b[2 * i + 1] =
        __builtin_shuffle(a[k], a[k + 2], Order{2, 3, 10, 11, 6, 7, 14, 15});
  }
  for (int i = 0; i < 4; ++i) {
    v[i] = __builtin_shuffle(b[i], b[i + 4], Order{0, 1, 2, 3, 8, 9, 10, 11});
    v[i + 4] =
        __builtin_shuffle(b[i], b[i + 4], Order{4, 5, 6, 7, 12, 13, 14, 15});
  }
}

/// Copies a block of planes to the canvas.
CAFFE_INLINE void Paint(const Geometry& g, const float* planes, float* canvas) {
  const int64_t pixels = g.places.size();
  const int* places = g.places.data();
  int i = 0;
  for (; i + 8 <= pixels; i += 8) {
    for (int c = 0; c < kBlock; c += 8) {
      Eight v[8];
      for (int k = 0; k < 8; ++k) {
        v[k] = *reinterpret_cast<const Eight*>(planes + (c + k) * pixels + i);
      }
      Transpose(v);
      for (int k = 0; k < 8; ++k) {
        *reinterpret_cast<Eight*>(canvas + places[i + k] + c) = v[k];
      }
    }
  }
  for (; i < pixels; ++i) {
    for (int c = 0; c < kBlock; ++c) {
      canvas[places[i] + c] = planes[c * pixels + i];
    }
  }
}

/// Copies or adds the canvas to a block of planes.
template <bool kAdd>
CAFFE_INLINE void Lift(const Geometry& g, const float* canvas, float* planes) {
  const int64_t pixels = g.places.size();
  const int* places = g.places.data();
  int i = 0;
  for (; i + 8 <= pixels; i += 8) {
    for (int c = 0; c < kBlock; c += 8) {
      Eight v[8];
      for (int k = 0; k < 8; ++k) {
        v[k] = *reinterpret_cast<const Eight*>(canvas + places[i + k] + c);
      }
      Transpose(v);
      for (int k = 0; k < 8; ++k) {
        Eight* out = reinterpret_cast<Eight*>(planes + (c + k) * pixels + i);
        *out = kAdd ? *out + v[k] : v[k];
      }
    }
  }
  for (; i < pixels; ++i) {
    for (int c = 0; c < kBlock; ++c) {
      float& out = planes[c * pixels + i];
      out = kAdd ? out + canvas[places[i] + c] : canvas[places[i] + c];
    }
  }
}

/// Where a block's first tile is among one point's values.
CAFFE_INLINE int64_t PointOffset(const Geometry& g, int64_t block) {
  const int blocks = g.channels / kBlock;
  return block / blocks * g.tiles[0] * g.tiles[1] * g.channels +
         block % blocks * kBlock;
}

template <Role kRole, int kKernel>
CAFFE_SIMD_CLONES void ApplyTo(const Geometry& g, int64_t blocks,
                               int64_t stride, float* canvas,
                               const float* images, float* points) {
  constexpr int kSide = Side(kKernel), kWindow = Window(kRole, kKernel);
  std::fill_n(canvas, g.canvas_size, 0.f);
  for (int64_t block = 0; block < blocks; ++block) {
    Paint(g, images + block * kBlock * g.places.size(), canvas);
    float* out = points + PointOffset(g, block);
    for (int h = 0; h < g.tiles[0]; ++h) {
      for (int w = 0; w < g.tiles[1]; ++w, out += g.channels) {
        const float* in = canvas + kStep * (h * g.canvas_row + w * kBlock);
        alignas(64) float half[kSide][kWindow][kBlock];
        for (int j = 0; j < kWindow; ++j) {
          Multiply<kRole, kKernel, false>(in + j * kBlock, g.canvas_row,
                                          half[0][j], kWindow * kBlock);
        }
        for (int i = 0; i < kSide; ++i) {
          Multiply<kRole, kKernel, false>(half[i][0], kBlock,
                                          out + i * kSide * stride, stride);
        }
      }
    }
  }
}

template <Role kRole, int kKernel>
CAFFE_SIMD_CLONES void AdjointTo(const Geometry& g, int64_t blocks,
                                 int64_t stride, float* canvas,
                                 const float* points, const float* bias,
                                 float* images) {
  constexpr int kSide = Side(kKernel), kWindow = Window(kRole, kKernel);
  for (int64_t block = 0; block < blocks; ++block) {
    float start[kBlock] = {};
    if (bias) std::copy_n(bias + block * kBlock % g.channels, kBlock, start);
    for (int i = 0; i < g.canvas_size; i += kBlock) {
#pragma omp simd
      for (int c = 0; c < kBlock; ++c) canvas[i + c] = start[c];
    }
    const float* in = points + PointOffset(g, block);
    for (int h = 0; h < g.tiles[0]; ++h) {
      for (int w = 0; w < g.tiles[1]; ++w, in += g.channels) {
        float* out = canvas + kStep * (h * g.canvas_row + w * kBlock);
        alignas(64) float half[kSide][kWindow][kBlock];
        for (int i = 0; i < kSide; ++i) {
          Multiply<kRole, kKernel, true>(in + i * kSide * stride, stride,
                                         half[i][0], kBlock);
        }
        for (int j = 0; j < kWindow; ++j) {
          Multiply<kRole, kKernel, true, true>(half[0][j], kWindow * kBlock,
                                               out + j * kBlock, g.canvas_row);
        }
      }
    }
    Lift<kRole == Role::kFilter>(g, canvas,
                                 images + block * kBlock * g.places.size());
  }
}

struct Kernels {
  void (*apply)(const Geometry&, int64_t, int64_t, float*, const float*,
                float*);
  void (*adjoint)(const Geometry&, int64_t, int64_t, float*, const float*,
                  const float*, float*);
};

template <Role kRole>
Kernels KernelsFor(int kernel) {
  if (kernel == 3) return {ApplyTo<kRole, 3>, AdjointTo<kRole, 3>};
  return {ApplyTo<kRole, 5>, AdjointTo<kRole, 5>};
}

Kernels KernelsFor(Role role, int kernel) {
  if (role == Role::kInput) return KernelsFor<Role::kInput>(kernel);
  if (role == Role::kFilter) return KernelsFor<Role::kFilter>(kernel);
  return KernelsFor<Role::kOutput>(kernel);
}

}  // namespace

WinogradTransform::WinogradTransform(Role role, int kernel, int channels,
                                     Pair size, Pair pad, Pair tiles)
    : role_(role), kernel_(kernel) {
  const int overlap = Window(role, kernel) - kStep;
  const int row = (tiles[1] * kStep + overlap) * kBlock;
  geometry_ = {channels, tiles, row, (tiles[0] * kStep + overlap) * row, {}};
  for (int h = 0; h < size[0]; ++h) {
    for (int w = 0; w < size[1]; ++w) {
      geometry_.places.push_back((h + pad[0]) * row + (w + pad[1]) * kBlock);
    }
  }
}

int WinogradTransform::points() const { return Side(kernel_) * Side(kernel_); }

int64_t WinogradTransform::stride(int count) const {
  // An odd number of cache lines, or a tile's points would share a cache set.
  const Geometry& g = geometry_;
  return (int64_t{count} * g.tiles[0] * g.tiles[1] * g.channels) | kBlock;
}

size_t WinogradTransform::scratch_size() const {
  return sizeof(float) * geometry_.canvas_size;
}

void WinogradTransform::Apply(int count, const float* images, float* points,
                              float* scratch) const {
  KernelsFor(role_, kernel_)
      .apply(geometry_, int64_t{count} * geometry_.channels / kBlock,
             stride(count), scratch, images, points);
}

void WinogradTransform::Adjoint(int count, const float* points,
                                const float* bias, float* images,
                                float* scratch) const {
  KernelsFor(role_, kernel_)
      .adjoint(geometry_, int64_t{count} * geometry_.channels / kBlock,
               stride(count), scratch, points, bias, images);
}

}  // namespace caffe::engines
