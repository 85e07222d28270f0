// Moving values between layouts and types.

#include <algorithm>
#include <cstring>

#include "caffe/engine/cpu/cpu_device.hpp"
#include "kernels/compiler.hpp"
#include "kernels/parallel.hpp"
#include "kernels/shares.hpp"

namespace caffe::engine {

using kernels::ShareStart;

namespace {

using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));
using Order = int __attribute__((vector_size(32)));
using Halves = uint16_t __attribute__((vector_size(16), aligned(2), may_alias));

KERNELS_INLINE void LoadEight(const float* from, Eight& v) {
  v = *reinterpret_cast<const Eight*>(from);
}

KERNELS_INLINE void LoadEight(const Bfloat* from, Eight& v) {
  const Halves halves = *reinterpret_cast<const Halves*>(from);
  v = reinterpret_cast<Eight>(__builtin_convertvector(halves, Order) << 16);
}

KERNELS_INLINE void StoreEight(const Eight& v, float* to) {
  *reinterpret_cast<Eight*>(to) = v;
}

KERNELS_INLINE void StoreEight(const Eight& v, Bfloat* to) {
#pragma omp simd
  for (int i = 0; i < 8; ++i) Store(v[i], to[i]);
}

KERNELS_INLINE void TransposeEight(Eight (&v)[8]) {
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

template <typename From, typename To>
KERNELS_SIMD_CLONES void TransposeMatrix(int rows, int columns,
                                         const From* from, int64_t from_pitch,
                                         To* to, int64_t to_pitch) {
  if (rows < 8 || columns < 8) {
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) {
        Store(Load(from[i * from_pitch + j]), to[j * to_pitch + i]);
      }
    }
    return;
  }
  // Bands of 16 rows fill whole cache lines. A last block overlaps the one
  // before it.
  for (int64_t band = 0; band < rows; band += 16) {
    for (int64_t column = 0; column < columns; column += 8) {
      for (int64_t row = band; row < rows && row < band + 16; row += 8) {
        const int64_t i = std::min<int64_t>(row, rows - 8);
        const int64_t j = std::min<int64_t>(column, columns - 8);
        Eight v[8];
        for (int k = 0; k < 8; ++k) {
          LoadEight(from + (i + k) * from_pitch + j, v[k]);
        }
        TransposeEight(v);
        for (int k = 0; k < 8; ++k) {
          StoreEight(v[k], to + (j + k) * to_pitch + i);
        }
      }
    }
  }
}

/// Transposes matrices with kFew rows, or with kFew columns, as shuffling
/// groups of channels and interleaving colours do.
template <int kFew, bool kRows, typename T>
KERNELS_SIMD_CLONES void Interleave(int64_t matrices, int64_t many,
                                    const T* from, T* to) {
  for (; matrices--; from += kFew * many, to += kFew * many) {
#pragma GCC ivdep
    for (int64_t j = 0; j < many; ++j) {
#pragma GCC unroll 4
      for (int i = 0; i < kFew; ++i) {
        const int64_t mixed = j * kFew + i, apart = i * many + j;
        to[kRows ? mixed : apart] = from[kRows ? apart : mixed];
      }
    }
  }
}

template <int kFew, typename T>
bool Interleaves(Transposition s, const T* from, T* to) {
  if (s.rows != kFew && s.columns != kFew) return false;
  const int64_t area = int64_t{s.rows} * s.columns;
  const int shares = omp_get_max_threads();
  ParallelFor(shares, s.matrices * area, [&](int i) {
    const int64_t first = ShareStart(s.matrices, shares, i), at = first * area;
    const int64_t count = ShareStart(s.matrices, shares, i + 1) - first;
    s.rows == kFew
        ? Interleave<kFew, true>(count, s.columns, from + at, to + at)
        : Interleave<kFew, false>(count, s.rows, from + at, to + at);
  });
  return true;
}

template <typename From, typename To>
KERNELS_SIMD_CLONES void ConvertPiece(int size, const From* from, To* to) {
#pragma omp simd
  for (int i = 0; i < size; ++i) Store(Load(from[i]), to[i]);
}

template <typename From, typename To>
void ConvertAll(int64_t count, const From* from, To* to) {
  ForEachPiece(count, [&](int64_t at, int size) {
    ConvertPiece(size, from + at, to + at);
  });
}

template <typename From, typename To>
void TransposeAll(Transposition s, const From* from, To* to) {
  const int64_t area = int64_t{s.rows} * s.columns;
  if (s.rows == 1 || s.columns == 1) {
    return ConvertAll(s.matrices * area, from, to);
  }
  if constexpr (std::is_same_v<From, To>) {
    if (Interleaves<2>(s, from, to) || Interleaves<3>(s, from, to) ||
        Interleaves<4>(s, from, to))
      return;
  }
  // A block's lines stay in the cache on both sides.
  constexpr int kSide = 256;
  const int64_t down = CeilDiv(s.rows, kSide);
  const int64_t blocks = down * CeilDiv(s.columns, kSide);
  ParallelFor(s.matrices * blocks, s.matrices * area, [&](int64_t task) {
    const int64_t at = task / blocks * area;
    const int64_t i = task % down * kSide, j = task % blocks / down * kSide;
    TransposeMatrix(std::min<int64_t>(kSide, s.rows - i),
                    std::min<int64_t>(kSide, s.columns - j),
                    from + at + i * s.columns + j, s.columns,
                    to + at + j * s.rows + i, s.rows);
  });
}

KERNELS_SIMD_CLONES void AddPiece(int64_t count, const float* term,
                                  float* sum) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) sum[i] += term[i];
}

}  // namespace

void CpuDevice::Transpose(Transposition shape, const void* from, void* to) {
  WithType(shape.from, [&](auto source) {
    WithType(shape.to, [&](auto target) {
      TransposeAll(shape, static_cast<const decltype(source)*>(from),
                   static_cast<decltype(target)*>(to));
    });
  });
}

void CpuDevice::CopyRows(Type type, int rows, int width, const void* from,
                         int from_pitch, void* to, int to_pitch) {
  ParallelFor(rows, int64_t{rows} * width, [&](int64_t i) {
    std::memcpy(At(to, type, i * to_pitch), At(from, type, i * from_pitch),
                width * SizeOf(type));
  });
}

void TransposeFloats(int rows, int columns, const float* from,
                     int64_t from_pitch, float* to, int64_t to_pitch) {
  TransposeMatrix(rows, columns, from, from_pitch, to, to_pitch);
}

void AddFloats(int64_t count, const float* term, float* sum) {
  AddPiece(count, term, sum);
}

void AddTransposed(int rows, int columns, const float* term, float* sum) {
  thread_local std::vector<float> transposed;
  transposed.resize(rows * columns);
  TransposeMatrix(rows, columns, term, columns, transposed.data(), rows);
  AddPiece(rows * columns, transposed.data(), sum);
}

void RoundFloats(int count, const float* from, Bfloat* to) {
  ConvertPiece(count, from, to);
}

}  // namespace caffe::engine
