#include "caffe/engines/winograd_transform.hpp"

#include <algorithm>

#include "caffe/util/simd.hpp"

namespace caffe::engines::winograd {
namespace {

constexpr int Window(Role role, int kernel) {
  if (role == kInput) return Side(kernel);
  return role == kFilter ? kernel : kStep;
}

struct Factors {
  float at[Side(5)][Side(5)];
};

/// Toom-Cook's construction. The last point is at infinity; the others are near
/// 1 and near each other's reciprocals, which keeps the rounding error small.
constexpr Factors FactorsFor(Role role, int kernel) {
  constexpr double kFor3[] = {0, 0.625, -0.625, 1.5, -1.5};
  constexpr double kFor5[] = {0, 1, -1, 0.5, -0.5, 2, -2};
  const double* points = kernel == 3 ? kFor3 : kFor5;
  const int finite = Side(kernel) - 1, window = Window(role, kernel);
  Factors matrix{};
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
    double power = role == kFilter ? 1 / value : 1;
    for (int j = 0; j < window; ++j) {
      if (role == kInput) {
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

/// write(i, c, sum over j of M[i][j] read(j, c)) for each lane c, or the same
/// with M'. Unrolling drops M's zeros.
template <Role kRole, int kKernel, bool kAdjoint, typename Read, typename Write>
CAFFE_INLINE void Combine(const Read& read, const Write& write) {
  constexpr Factors kFactors = FactorsFor(kRole, kKernel);
  constexpr int kIn = kAdjoint ? Side(kKernel) : Window(kRole, kKernel);
  constexpr int kOut = kAdjoint ? Window(kRole, kKernel) : Side(kKernel);
#pragma GCC ivdep
  for (int c = 0; c < kLanes; ++c) {
    float values[kIn];
#pragma GCC unroll 8
    for (int j = 0; j < kIn; ++j) values[j] = read(j, c);
#pragma GCC unroll 8
    for (int i = 0; i < kOut; ++i) {
      float sum = -0.f;
#pragma GCC unroll 8
      for (int j = 0; j < kIn; ++j) {
        const float factor = kAdjoint ? kFactors.at[j][i] : kFactors.at[i][j];
        if (factor != 0) sum += factor * values[j];
      }
      write(i, c, sum);
    }
  }
}

/// Where a tile's window lies. Its rows and columns may overhang the image.
struct Corner {
  CAFFE_INLINE Corner(const Tiling& t, int tile)
      : column(tile % t.tiles[1]),
        row(tile / t.tiles[1] % t.tiles[0]),
        h(row * kStep - t.pad[0]),
        w(column * kStep - t.pad[1]),
        image(tile / t.tiles[1] / t.tiles[0]) {}

  /// The offset of the window's pixel (i, j), or -1 in the padding.
  CAFFE_INLINE int64_t Offset(const Tiling& t, int i, int j) const {
    const bool inside =
        h + i >= 0 && h + i < t.size[0] && w + j >= 0 && w + j < t.size[1];
    return inside
               ? ((image * t.size[0] + h + i) * t.size[1] + w + j) * t.channels
               : -1;
  }

  int column, row, h, w;
  int64_t image;
};

/// A tile takes this many channels at a time, which `outside` stands in for.
constexpr int kRun = 256;

template <Role kRole, int kKernel, typename T>
CAFFE_SIMD_CLONES void ApplyAs(const Tiling t, Range tiles, const T* images,
                               const Points points, int64_t row) {
  constexpr int kSide = Side(kKernel), kWindow = Window(kRole, kKernel);
  alignas(64) static const T outside[kRun] = {};
  const int64_t stride = points.stride();
  for (int tile = tiles.begin; tile < tiles.end; ++tile, ++row) {
    const Corner corner(t, tile);
    for (int first = 0; first < points.columns; first += kRun) {
      const T* pixels[kWindow][kWindow];
      for (int i = 0; i < kWindow; ++i) {
        for (int j = 0; j < kWindow; ++j) {
          const int64_t at = corner.Offset(t, i, j);
          pixels[i][j] = at < 0 ? outside : images + at + first;
        }
      }
      for (int lane = 0; lane < std::min(kRun, points.columns - first);
           lane += kLanes) {
        float* out = points.values + row * points.columns + first + lane;
        alignas(64) float half[kSide][kWindow][kLanes];
        for (int j = 0; j < kWindow; ++j) {
          // The next tile's new pixels: too many streams for the hardware.
          for (int i = 0;
               kRole != kFilter && j >= kWindow - kStep && i < kWindow; ++i) {
            __builtin_prefetch(pixels[i][j] + lane + kStep * t.channels, 0, 2);
          }
          Combine<kRole, kKernel, false>(
              [&](int i, int c)
                  CAFFE_INLINED { return Load((pixels[i][j] + lane)[c]); },
              [&](int i, int c, float v) CAFFE_INLINED { half[i][j][c] = v; });
        }
        for (int i = 0; i < kSide; ++i, out += kSide * stride) {
          Combine<kRole, kKernel, false>(
              [&](int j, int c) CAFFE_INLINED { return half[i][j][c]; },
              [&](int j, int c, float v)
                  CAFFE_INLINED { out[j * stride + c] = v; });
        }
      }
    }
  }
}

template <Role kRole, int kKernel, typename T>
CAFFE_SIMD_CLONES void AdjointAs(const Tiling t, Range tiles,
                                 const Points points, const Finish finish,
                                 T* images, int64_t row) {
  constexpr int kSide = Side(kKernel), kWindow = Window(kRole, kKernel);
  constexpr int kOverlap = kRole == kInput ? kWindow - kStep : 0;
  alignas(64) static const T nothing[kRun] = {};
  alignas(64) static const float no_bias[kRun] = {};
  alignas(64) T outside[kRun];
  const int64_t stride = points.stride();
  for (int tile = tiles.begin; tile < tiles.end; ++tile, ++row) {
    const Corner corner(t, tile);
    for (int first = 0; first < points.columns; first += kRun) {
      T* pixels[kWindow][kWindow];
      const T* before[kWindow][kWindow];
      for (int i = 0; i < kWindow; ++i) {
        for (int j = 0; j < kWindow; ++j) {
          const int64_t at = corner.Offset(t, i, j);
          const bool written = finish.adds || (corner.row && i < kOverlap) ||
                               (corner.column && j < kOverlap);
          pixels[i][j] = at < 0 ? outside : images + at + first;
          before[i][j] = at >= 0 && written ? pixels[i][j] : nothing;
        }
      }
      for (int lane = 0; lane < std::min(kRun, points.columns - first);
           lane += kLanes) {
        const float* in = points.values + row * points.columns + first + lane;
        const float* bias =
            (finish.bias ? finish.bias + first : no_bias) + lane;
        alignas(64) float half[kSide][kWindow][kLanes];
        for (int i = 0; i < kSide; ++i, in += kSide * stride) {
          Combine<kRole, kKernel, true>(
              [&](int j, int c) CAFFE_INLINED { return in[j * stride + c]; },
              [&](int j, int c, float v) CAFFE_INLINED { half[i][j][c] = v; });
        }
        for (int j = 0; j < kWindow; ++j) {
          Combine<kRole, kKernel, true>(
              [&](int i, int c) CAFFE_INLINED { return half[i][j][c]; },
              [&](int i, int c, float v) CAFFE_INLINED {
                if (kRole != kFilter) v += Load((before[i][j] + lane)[c]);
                if (kRole == kOutput) v = Rectified(v + bias[c], finish.slope);
                Store(v, (pixels[i][j] + lane)[c]);
              });
        }
      }
    }
  }
}

/// Calls body(role, kernel, T()), the first two as integral constants.
template <typename Body>
void WithTiling(const Tiling& t, const Body& body) {
  const auto with_kernel = [&](auto role, auto type) {
    t.kernel == 3 ? body(role, std::integral_constant<int, 3>(), type)
                  : body(role, std::integral_constant<int, 5>(), type);
  };
  if (t.role == kFilter) {
    return with_kernel(std::integral_constant<Role, kFilter>(), float());
  }
  WithType(t.type, [&](auto type) {
    t.role == kInput
        ? with_kernel(std::integral_constant<Role, kInput>(), type)
        : with_kernel(std::integral_constant<Role, kOutput>(), type);
  });
}

}  // namespace

void Apply(const Tiling& tiling, Range tiles, const void* images,
           const Points& points, int row) {
  WithTiling(tiling, [&](auto role, auto kernel, auto type) {
    ApplyAs<role(), kernel()>(
        tiling, tiles, static_cast<const decltype(type)*>(images), points, row);
  });
}

void Adjoint(const Tiling& tiling, Range tiles, const Points& points,
             const Finish& finish, void* images, int row) {
  WithTiling(tiling, [&](auto role, auto kernel, auto type) {
    AdjointAs<role(), kernel()>(tiling, tiles, points, finish,
                                static_cast<decltype(type)*>(images), row);
  });
}

}  // namespace caffe::engines::winograd
