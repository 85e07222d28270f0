// Packing panels, and multiplying by one. Only for kernels.hpp.

#ifndef CAFFE_ENGINE_CPU_VECTORS_PANELS_HPP_
#define CAFFE_ENGINE_CPU_VECTORS_PANELS_HPP_

namespace caffe::engine {
namespace {

constexpr int kTileRows = 6;

/// Fetches a little of what is Ahead at each step of a product.
struct Fetcher {
  Fetcher(Ahead ahead, int64_t steps)
      : at(ahead.start),
        pace(std::min<int64_t>(CeilDiv(ahead.bytes, steps), 64)) {}

  KERNELS_INLINE void Step() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += pace;
  }

  uintptr_t at, pace;
};

/// The tile of c at (row, column), which has all its sums in registers.
template <typename T, int kRows, int kCount>
[[gnu::noinline]] void MultiplyTile(const PanelProduct& p, int row, int column,
                                    Fetcher (&fetchers)[2]) {
  const int last =
      std::min<int>(p.c.columns - column - (kCount - 1) * kLanes, kLanes);
  Vector sums[kRows][kCount];
  const auto each = [&](const auto& body) KERNELS_INLINED {
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) {
        body(sums[i][j], i, j * kLanes, j + 1 < kCount ? kLanes : last);
      }
    }
  };
  char* const c = static_cast<char*>(
      const_cast<void*>(At(p.c.values, p.c.type, row * p.c.pitch + column)));
  const int64_t size = SizeOf(p.c.type), c_row = p.c.pitch * size;
  each([&](Vector& sum, int i, int j, int) KERNELS_INLINED {
    sum = Vector{};
    __builtin_prefetch(c + i * c_row + j * size, 1);
  });
  if (p.start) {
    const float* start = p.start + row * p.start_pitch + column;
    each([&](Vector& sum, int i, int j, int count) KERNELS_INLINED {
      sum = Read(start + i * p.start_pitch + j, count);
    });
  }

  const int64_t a_row = p.a_row, a_step = p.a_step, b_pitch = p.b.pitch;
  const char* a = static_cast<const char*>(p.a) + row * a_row;
  const float* b = static_cast<const float*>(p.b.values) + column;
  Fetcher one = fetchers[0], other = fetchers[1];
  for (int k = p.b.rows; k > 0; --k, a += a_step, b += b_pitch) {
    one.Step();
    other.Step();
    each([&](Vector& sum, int i, int j, int) KERNELS_INLINED {
      using Words = int __attribute__((vector_size(sizeof(Vector))));
      int word;
      std::memcpy(&word, a + i * a_row, sizeof word);
      sum = AddProducts(sum, Vector(Words{} + word), Read(b + j, kLanes), T());
    });
  }
  fetchers[0] = one, fetchers[1] = other;

  const Finish finish = p.finish;
  const auto finish_as = [&](auto type) KERNELS_INLINED {
    const auto at = [&](int i, int j) KERNELS_INLINED {
      return reinterpret_cast<decltype(type)*>(c + i * c_row) + j;
    };
    if (finish.adds) {
      each([&](Vector& sum, int i, int j, int count)
               KERNELS_INLINED { sum += Read(at(i, j), count); });
    }
    Activate<kRows * kCount>(
        finish.activation, [&](const auto& body) KERNELS_INLINED {
          each([&](Vector& sum, int, int, int) KERNELS_INLINED { body(sum); });
        });
    each([&](Vector& sum, int i, int j, int count)
             KERNELS_INLINED { Write(sum, at(i, j), count); });
  };
  p.c.type == Type::kFloat ? finish_as(float()) : finish_as(T());
}

void MultiplyPanel(const PanelProduct& p) {
  constexpr int kTileColumns = kAcross * kLanes;
  const int tiles = CeilDiv(p.c.rows, kTileRows);
  const int64_t steps = CeilDiv(p.c.columns, kTileColumns) * tiles * p.b.rows;
  Fetcher fetchers[] = {{p.ahead[0], steps}, {p.ahead[1], steps}};
  // Even tiles, since a row or two alone would wait for its own sums.
  const int fewer = p.c.rows / tiles, more = p.c.rows % tiles;
  WithLanesOf(p.type, [&](auto type) {
    for (int column = 0; column < p.c.columns; column += kTileColumns) {
      WithCount<kAcross>(
          CeilDiv(p.c.columns - column, kLanes), [&](auto across) {
            for (int tile = 0, row = 0; tile < tiles; ++tile) {
              WithCount<kTileRows>(fewer + (tile < more), [&](auto down) {
                MultiplyTile<decltype(type), down(), across()>(p, row, column,
                                                               fetchers);
                row += down();
              });
            }
          });
    }
  });
}

template <typename From, typename To>
void PackAs(const Matrix from, const Panels to) {
  constexpr int kRows = sizeof(float) / sizeof(To);
  const int64_t depth = to.depth(), padded = to.padded();
  for (int64_t k = 0; k < depth; ++k) {
    const From* row =
        static_cast<const From*>(from.values) + k * kRows * from.pitch;
    const bool whole = (k + 1) * kRows <= from.rows;
    for (int64_t first = 0; first < padded; first += Panels::kWidth) {
      const int width = std::min<int64_t>(padded - first, Panels::kWidth);
      float* out = to.words + first * depth + k * width;
      const auto copy = [&](int j, int count, int below) KERNELS_INLINED {
        auto words = Read(row + first + j, count);
        if constexpr (kRows == 2) {
          words = Paired(words, Read(row + from.pitch + first + j, below));
        }
        Write(words, out + j, kLanes);
      };
      if (whole && first + Panels::kWidth <= from.columns) {
        for (int j = 0; j < Panels::kWidth; j += kLanes)
          copy(j, kLanes, kLanes);
        continue;
      }
      for (int j = 0; j < width; j += kLanes) {
        const int count =
            std::clamp<int64_t>(from.columns - first - j, 0, kLanes);
        copy(j, count, whole ? count : 0);
      }
    }
  }
}

void PackRows(const Matrix& from, const Panels& to) {
  WithLanesOf(to.type, [&](auto type) {
    using T = decltype(type);
    from.type == Type::kFloat ? PackAs<float, T>(from, to)
                              : PackAs<T, T>(from, to);
  });
}

}  // namespace
}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_VECTORS_PANELS_HPP_
