// Winograd's transforms, a register of channels at a time. Only for
// kernels.hpp.

#ifndef CAFFE_ENGINE_CPU_VECTORS_WINOGRAD_TILES_HPP_
#define CAFFE_ENGINE_CPU_VECTORS_WINOGRAD_TILES_HPP_

namespace caffe::engine::winograd {
namespace {

constexpr int Window(Role role, int kernel, int stride) {
  if (role == kInput) return Side(kernel, stride);
  return role == kFilter ? kernel : kStep;
}

constexpr int kLongest = Side(3, 2);

struct Factors {
  float at[kLongest][kLongest];
};

/// Toom-Cook's construction. The last point is at infinity; the others are near
/// 1 and near each other's reciprocals, which keeps the rounding error small.
constexpr Factors ToomCook(Role role, int kernel) {
  constexpr double kFor2[] = {0.375, -0.375, 1.25, -1.25};
  constexpr double kFor3[] = {0, 0.625, -0.625, 1.5, -1.5};
  constexpr double kFor5[] = {0, 1, -1, 0.5, -0.5, 2, -2};
  const double* points = kernel == 2 ? kFor2 : kernel == 3 ? kFor3 : kFor5;
  const int finite = Side(kernel, 1) - 1, window = Window(role, kernel, 1);
  Factors matrix{};
  for (int i = 0; i <= finite; ++i) {
    // The polynomial whose roots are the other points, and its value at this.
    double polynomial[kLongest] = {1};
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

constexpr Factors FactorsFor(Role role, int kernel, int stride) {
  if (stride == 1) return ToomCook(role, kernel);
  const Factors even = ToomCook(role, 2);
  Factors matrix{};
  for (int i = 0; i < Side(2, 1); ++i) {
    for (int j = 0; j < Window(role, 2, 1); ++j) {
      matrix.at[i][role == kOutput ? j : 2 * j] = even.at[i][j];
    }
  }
  for (int i = 0; i < kStep; ++i) {
    const int j = role == kOutput ? i : role == kInput ? 2 * i + 1 : 1;
    matrix.at[Side(2, 1) + i][j] = 1;
  }
  return matrix;
}

/// Calls body(i as a constant) for each i below kCount, which drops M's zeros.
template <int kCount, typename Body>
KERNELS_INLINE void Unrolled(const Body& body) {
  if constexpr (kCount > 0) {
    Unrolled<kCount - 1>(body);
    body(std::integral_constant<int, kCount - 1>());
  }
}

/// The transform along one axis. Without a stride, opposite points (1 and 2,
/// and so on) have rows of M that differ only in the signs of their odd
/// columns.
template <Role kIs, int kKernel, int kStride>
struct Axis {
  static constexpr Role kRole = kIs;
  static constexpr int kSide = Side(kKernel, kStride);
  static constexpr int kWindow = Window(kRole, kKernel, kStride);
  /// From one window to the next.
  static constexpr int kAdvance = kRole == kInput ? kStep * kStride : kStep;
  static constexpr Factors kM = FactorsFor(kRole, kKernel, kStride);

  static constexpr bool Leads(int i) {
    return kStride == 1 && i % 2 && i + 1 < kSide;
  }
  static constexpr bool Follows(int i) { return i > 0 && Leads(i - 1); }

  /// write(i, sum over j of M[i][j] read(j))
  template <typename Reader, typename Writer>
  KERNELS_INLINE static void Apply(const Reader& read, const Writer& write) {
    Vector values[kWindow];
    Unrolled<kWindow>([&](auto j) KERNELS_INLINED { values[j] = read(j); });
    Unrolled<kSide>([&](auto i) KERNELS_INLINED {
      if (Follows(i)) return;
      Vector sums[] = {-Vector{}, -Vector{}};
      Unrolled<kWindow>([&](auto j) KERNELS_INLINED {
        if (kM.at[i][j]) sums[Leads(i) && j % 2] += kM.at[i][j] * values[j];
      });
      write(i, sums[0] + sums[1]);
      if (Leads(i)) write(i + 1, sums[0] - sums[1]);
    });
  }

  /// write(j, sum over i of M[i][j] read(i))
  template <typename Reader, typename Writer>
  KERNELS_INLINE static void Adjoint(const Reader& read, const Writer& write) {
    Vector values[kSide];
    Unrolled<kSide>([&](auto i) KERNELS_INLINED {
      values[i] = Leads(i)     ? read(i) + read(i + 1)
                  : Follows(i) ? read(i - 1) - read(i)
                               : read(i);
    });
    Unrolled<kWindow>([&](auto j) KERNELS_INLINED {
      Vector sum = -Vector{};
      Unrolled<kSide>([&](auto i) KERNELS_INLINED {
        if (Follows(i) || !kM.at[i][j]) return;
        sum += kM.at[i][j] * values[i + (Leads(i) && j % 2)];
      });
      write(j, sum);
    });
  }

  /// Along both axes. Only the window's `columns` are read; the rest is zero.
  template <typename Reader, typename Writer>
  KERNELS_INLINE static void ApplyTwice(Range columns, const Reader& read,
                                        const Writer& write) {
    Vector half[kSide][kWindow];
    for (int j = 0; j < kWindow; ++j) {
      if (j < columns.begin || j >= columns.end) {
        for (auto& row : half) row[j] = Vector{};
        continue;
      }
      Apply([&](int i) KERNELS_INLINED { return read(i, j); },
            [&](int i, Vector v) KERNELS_INLINED { half[i][j] = v; });
    }
    for (int i = 0; i < kSide; ++i) {
      Apply([&](int j) KERNELS_INLINED { return half[i][j]; },
            [&](int j, Vector v) KERNELS_INLINED { write(i * kSide + j, v); });
    }
  }
};

/// Where a tile's window lies, and which of its pixels are within the image.
template <typename M>
struct Corner {
  static constexpr int kWindow = M::kWindow;

  Corner(const Tiling& t, int tile)
      : column(tile % t.tiles[1]),
        row(tile / t.tiles[1] % t.tiles[0]),
        pitch(int64_t{t.size[1]} * t.channels) {
    const int h = row * M::kAdvance - t.pad[0],
              w = column * M::kAdvance - t.pad[1];
    const int64_t image = tile / t.tiles[1] / t.tiles[0];
    columns = {std::max(-w, 0), std::min(t.size[1] - w, kWindow)};
    for (int i = 0; i < kWindow; ++i) {
      const int nearest = std::clamp(h + i, 0, t.size[0] - 1);
      offsets[i] = (image * t.size[0] + nearest) * pitch + w * t.channels;
      lanes[i] = nearest == h + i ? kLanes : 0;
    }
  }

  int column, row;
  int64_t pitch;
  Range columns;
  int64_t offsets[kWindow];  // Of each row,
  int lanes[kWindow];        // which has no lanes in the padding.
};

/// The next tile's pixels are too many streams for the hardware to foresee.
template <typename M, typename T>
KERNELS_INLINE void FetchNext(const Tiling& t, const T* pixel) {
  const uintptr_t next = sizeof(T) * M::kAdvance * t.channels;
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(pixel) + next));
}

template <typename M, typename T, typename Point>
void ApplyAs(const Tiling t, Range tiles, const T* images, const Points points,
             int64_t row) {
  const int64_t stride = points.stride();
  for (int tile = tiles.begin; tile < tiles.end; ++tile, ++row) {
    const Corner<M> corner(t, tile);
    for (int lane = 0; lane < points.columns; lane += kLanes) {
      Point* out =
          static_cast<Point*>(points.values) + row * points.columns + lane;
      M::ApplyTwice(
          corner.columns,
          [&](int i, int j) KERNELS_INLINED {
            const T* pixel =
                images + (corner.offsets[i] + j * t.channels + lane);
            FetchNext<M>(t, pixel);
            return Read(pixel, corner.lanes[i]);
          },
          [&](int point, Vector v)
              KERNELS_INLINED { Write(v, out + point * stride, kLanes); });
    }
  }
}

template <typename M, typename Point>
void ApplyToFilters(Range filters, const float* taps, const Points points,
                    int64_t row) {
  constexpr int kKernel = M::kWindow;
  constexpr int kRows = sizeof(float) / sizeof(Point);
  const int64_t stride = points.stride() / kRows, columns = points.columns;
  for (int64_t i = filters.begin; i < filters.end; i += kRows, row += kRows) {
    for (int lane = 0; lane < columns; lane += kLanes) {
      const int within = lane % Panels::kWidth;
      const Panels panel = points.panels(0).Columns(lane - within);
      float* out = panel.words + row / kRows * panel.columns + within;
      const auto transform = [&](int64_t filter,
                                 const auto& write) KERNELS_INLINED {
        const float* in = taps + filter * kKernel * kKernel * columns + lane;
        M::ApplyTwice(
            {0, kKernel},
            [&](int h, int w) KERNELS_INLINED {
              return Read(in + (h * kKernel + w) * columns, kLanes);
            },
            write);
      };
      Vector even[M::kSide * M::kSide];
      if constexpr (kRows == 2) {
        transform(i,
                  [&](int point, auto v) KERNELS_INLINED { even[point] = v; });
      }
      transform(i + kRows - 1, [&](int point, auto v) KERNELS_INLINED {
        if constexpr (kRows == 2) v = Paired(even[point], v);
        Write(v, out + point * stride, kLanes);
      });
    }
  }
}

template <typename M, typename T>
void AdjointAs(const Tiling t, Range tiles, const Points points,
               const Finish finish, T* images, int64_t row) {
  constexpr Role kRole = M::kRole;
  constexpr int kOverlap = M::kWindow - M::kAdvance;
  const int64_t stride = points.stride();
  for (int tile = tiles.begin; tile < tiles.end; ++tile, ++row) {
    const Corner<M> corner(t, tile);
    for (int lane = 0; lane < points.columns; lane += kLanes) {
      const float* in =
          static_cast<float*>(points.values) + row * points.columns + lane;
      const Vector bias =
          finish.bias ? Read(finish.bias + lane, kLanes) : Vector{};
      Vector half[M::kSide][M::kWindow];
      for (int i = 0; i < M::kSide; ++i, in += M::kSide * stride) {
        M::Adjoint(
            [&](int j)
                KERNELS_INLINED { return Read(in + j * stride, kLanes); },
            [&](int j, Vector v) KERNELS_INLINED { half[i][j] = v; });
      }
      for (int j = corner.columns.begin; j < corner.columns.end; ++j) {
        M::Adjoint(
            [&](int i) KERNELS_INLINED { return half[i][j]; },
            [&](int i, Vector v) KERNELS_INLINED {
              if (!corner.lanes[i]) return;
              T* pixel = images + (corner.offsets[i] + j * t.channels + lane);
              const bool written =
                  kRole == kInput && ((corner.row && i < kOverlap) ||
                                      (corner.column && j < kOverlap));
              if (kRole != kFilter) FetchNext<M>(t, pixel);
              if (written || finish.adds) v += Read(pixel, kLanes);
              if (kRole == kOutput) {
                v += bias;
                Activate<1>(finish.activation,
                            [&](const auto& body) KERNELS_INLINED { body(v); });
              }
              Write(v, pixel, kLanes);
            });
      }
    }
  }
}

template <Role kRole, typename T, typename Body>
void WithAxis(const Tiling& t, const Body& body) {
  t.stride == 2   ? body(Axis<kRole, 3, 2>(), T())
  : t.kernel == 3 ? body(Axis<kRole, 3, 1>(), T())
                  : body(Axis<kRole, 5, 1>(), T());
}

/// Calls body(its Axis, a value of its type).
template <typename Body>
void WithTiling(const Tiling& t, const Body& body) {
  if (t.role == kFilter) return WithAxis<kFilter, float>(t, body);
  WithLanesOf(t.type, [&](auto type) {
    t.role == kInput ? WithAxis<kInput, decltype(type)>(t, body)
                     : WithAxis<kOutput, decltype(type)>(t, body);
  });
}

void ApplyToTiles(const Tiling& tiling, Range tiles, const void* images,
                  const Points& points, int row) {
  WithTiling(tiling, [&](auto axis, auto type) {
    using M = decltype(axis);
    using T = decltype(type);
    const T* from = static_cast<const T*>(images);
    WithLanesOf(points.type, [&](auto point) {
      if constexpr (M::kRole == kFilter) {
        ApplyToFilters<M, decltype(point)>(tiles, from, points, row);
      } else {
        ApplyAs<M, T, decltype(point)>(tiling, tiles, from, points, row);
      }
    });
  });
}

void AdjointOfTiles(const Tiling& tiling, Range tiles, const Points& points,
                    const Finish& finish, void* images, int row) {
  WithTiling(tiling, [&](auto axis, auto type) {
    AdjointAs<decltype(axis)>(tiling, tiles, points, finish,
                              static_cast<decltype(type)*>(images), row);
  });
}

}  // namespace
}  // namespace caffe::engine::winograd

#endif  // CAFFE_ENGINE_CPU_VECTORS_WINOGRAD_TILES_HPP_
