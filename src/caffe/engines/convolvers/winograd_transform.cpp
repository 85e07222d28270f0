#include "caffe/engines/winograd_transform.hpp"

#include <algorithm>

#include "caffe/util/simd.hpp"

namespace caffe::engines {
namespace {

using Geometry = WinogradTransform::Geometry;
using Role = WinogradTransform::Role;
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

/// Up to kBlock channels of one image.
struct Block {
  CAFFE_INLINE Block(const Geometry& g, int64_t index) {
    const int blocks = g.row / kBlock;
    const int64_t image = index / blocks;
    first = index % blocks * kBlock;
    count = std::min(kBlock, g.channels - first);
    pixels = (image * g.channels + first) * g.places.size();
    points = image * g.tiles[0] * g.tiles[1] * g.row + first;
  }

  int first, count;
  int64_t pixels, points;  // Offsets in the images and in one point's matrix.
};

template <Role kRole, int kKernel>
CAFFE_SIMD_CLONES void ApplyTo(const Geometry& g, int64_t blocks,
                               int64_t stride, float* canvas,
                               const float* images, float* points) {
  constexpr int kSide = Side(kKernel), kWindow = Window(kRole, kKernel);
  std::fill_n(canvas, g.canvas_size, 0.f);
  for (int64_t index = 0; index < blocks; ++index) {
    const Block block(g, index);
    Paint(g.places, block.count, images + block.pixels, canvas);
    float* out = points + block.points;
    for (int h = 0; h < g.tiles[0]; ++h) {
      for (int w = 0; w < g.tiles[1]; ++w, out += g.row) {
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
  for (int64_t index = 0; index < blocks; ++index) {
    const Block block(g, index);
    float start[kBlock] = {};
    if (bias) std::copy_n(bias + block.first, block.count, start);
    for (int64_t i = 0; i < g.canvas_size; i += kBlock) {
#pragma omp simd
      for (int c = 0; c < kBlock; ++c) canvas[i + c] = start[c];
    }
    const float* in = points + block.points;
    for (int h = 0; h < g.tiles[0]; ++h) {
      for (int w = 0; w < g.tiles[1]; ++w, in += g.row) {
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
    Lift<kRole == Role::kFilter>(g.places, block.count, canvas,
                                 images + block.pixels);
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
  const int columns = tiles[1] * kStep + overlap;
  const int64_t canvas_row = int64_t{columns} * kBlock;
  geometry_ = {channels,
               static_cast<int>(CeilDiv(channels, kBlock) * kBlock),
               tiles,
               canvas_row,
               (tiles[0] * kStep + overlap) * canvas_row,
               PlacesFor(size[0], size[1], pad[0], pad[1], columns)};
}

int WinogradTransform::points() const { return Side(kernel_) * Side(kernel_); }

int64_t WinogradTransform::stride(int count) const {
  // An odd number of cache lines, or a tile's points would share a cache set.
  const Geometry& g = geometry_;
  return (int64_t{count} * g.tiles[0] * g.tiles[1] * g.row) | kBlock;
}

size_t WinogradTransform::scratch_size() const {
  return sizeof(float) * geometry_.canvas_size;
}

void WinogradTransform::Apply(int count, const float* images, float* points,
                              float* scratch) const {
  KernelsFor(role_, kernel_)
      .apply(geometry_, int64_t{count} * geometry_.row / kBlock, stride(count),
             scratch, images, points);
}

void WinogradTransform::Adjoint(int count, const float* points,
                                const float* bias, float* images,
                                float* scratch) const {
  KernelsFor(role_, kernel_)
      .adjoint(geometry_, int64_t{count} * geometry_.row / kBlock,
               stride(count), scratch, points, bias, images);
}

}  // namespace caffe::engines
