#ifndef KERNELS_CENTER_LOSS_CPU_KERNELS_HPP_
#define KERNELS_CENTER_LOSS_CPU_KERNELS_HPP_

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstring>
#include <type_traits>

#include "kernels/center_loss/cpu.hpp"
#include "kernels/compiler.hpp"

// The inner loops of one thread. A kernel inlines all that it calls, so that
// all of it has the vector width of the clone.
#define KERNELS_KERNEL __attribute__((flatten)) KERNELS_SIMD_CLONES

namespace kernels {

// A thread that writes more gradient than this cannot keep it in the cache.
constexpr size_t kStreamBytes = 8 << 20;

/// In rows: about 768 values, which covers the latency of memory.
inline int Lookahead(int dim) { return 1 + 768 / std::max(dim, 32); }

/// Visits [begin, end), whose features and gradient are row-major. Row r is
/// at (r - first_row) * stride.
template <typename T>
struct Tile {
  const typename Cpu<T>::Visit* visits;
  int begin, end;
  const T* features;
  T* gradient;
  int first_row;
  size_t stride;
  int dim;
  int lookahead = Lookahead(dim);

  size_t offset(int visit) const {
    return (visits[visit].row - first_row) * stride;
  }
};

template <typename T>
bool AllZero(const T* values, int count) {
  return std::all_of(values, values + count, [](T v) { return v == 0; });
}

/// Calls body(d, width) along a row: whole cache lines, then ever smaller
/// pieces. Each width is a constant, so each call is one vector instruction.
template <typename T, int width = 64 / sizeof(T), typename Body>
void ForEachPiece(int dim, Body body, int d = 0) {
  for (; d + width <= dim; d += width)
    body(d, std::integral_constant<int, width>());
  if constexpr (width > 1) {
    if (d < dim) ForEachPiece<T, width / 2>(dim, body, d);
  }
}

/// The sum of the lanes, by halves, so that each round is one vector addition.
template <int width, typename T>
T Across(const T* lanes) {
  if constexpr (width == 1) {
    return lanes[0];
  } else {
    T half[width / 2];
#pragma omp simd
    for (int k = 0; k < width / 2; ++k)
      half[k] = lanes[k] + lanes[k + width / 2];
    return Across<width / 2>(half);
  }
}

/// Fetches a line to be written, which also takes it from the other cores. GCC
/// leaves this instruction out of x86-64's levels, though all can run it.
inline void Claim(const void* line) {
#ifdef __x86_64__
  asm("prefetchw (%0)" ::"r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

/// The row and center of a later visit. They are fetched ahead by hand, since
/// the hardware cannot foresee which come next.
template <typename T>
struct Upcoming {
  Upcoming(const Tile<T>& tile, int visit, const T* centers) {
    const int later = std::min(visit + tile.lookahead, tile.end - 1);
    x = tile.features + tile.offset(later);
    c = centers + size_t(std::max(0, tile.visits[later].label)) * tile.dim;
  }
  void Fetch(int d) const {
    __builtin_prefetch(x + d);
    __builtin_prefetch(c + d);
  }

  const T *x, *c;
};

template <typename Policy, typename T>
KERNELS_KERNEL Totals WeighRows(Tile<T> tile, const T* row_weights,
                                const T* centers, Rule<T> rule,
                                Weights<T>* weights) {
  constexpr int kLine = 64 / sizeof(T), kTerms = Policy::kTerms;
  Totals totals{};
  for (int i = tile.begin; i < tile.end; ++i) {
    if (tile.visits[i].label < 0) continue;
    const T* x = tile.features + tile.offset(i);
    const T* c = centers + size_t(tile.visits[i].label) * tile.dim;
    const Upcoming<T> upcoming(tile, i, centers);
    T sums[kTerms];
    for (int t = 0; t < kTerms; ++t) {
      T lanes[kLine] = {}, sum = 0;
      ForEachPiece<T>(tile.dim, [&](int d, auto width) {
        upcoming.Fetch(d);
        const T *a = x + d, *b = c + d;
        if constexpr (width == kLine) {
#pragma omp simd
          for (int k = 0; k < kLine; ++k)
            lanes[k] += Policy::Term(t, a[k], b[k]);
        } else {
          for (int k = 0; k < width; ++k) sum += Policy::Term(t, a[k], b[k]);
        }
      });
      sums[t] = sum + Across<kLine>(lanes);
    }
    weights[i] = rule.template Weigh<Policy>(
        sums, row_weights ? row_weights[tile.visits[i].row] : 1,
        rule.first_batch && AllZero(c, tile.dim), &totals);
  }
  return totals;
}

template <typename T>
KERNELS_KERNEL void MoveCenters(const Stage<T>* stage, int begin, int end,
                                Rule<T> rule, T* centers) {
  const int dim = stage->dim(), lookahead = Lookahead(dim);
  const int* labels = stage->labels();
  for (int slot = begin; slot < end; ++slot) {
    T* center = centers + size_t(labels[slot]) * dim;
    const T* sum = stage->sum(slot);
    const T* upcoming =
        centers + size_t(labels[std::min(slot + lookahead, end - 1)]) * dim;
    const T rate = rule.Rate(stage->counts()[slot],
                             rule.first_batch && AllZero(center, dim));
    ForEachPiece<T>(dim, [&](int d, auto width) {
      Claim(upcoming + d);
      const T* from = sum + d;
      T* to = center + d;
#pragma omp simd
      for (int k = 0; k < int{width}; ++k) to[k] += rate * from[k];
    });
  }
}

/// A line that is streamed goes past the cache, which spares reading it first.
template <int width, typename T>
void Store(const T* piece, [[maybe_unused]] bool stream, T* to) {
#ifdef __SSE2__
  if constexpr (width * sizeof(T) == 64) {
    if (stream) {
      for (int i = 0; i < 4; ++i) {
        _mm_stream_si128(
            reinterpret_cast<__m128i*>(to) + i,
            _mm_loadu_si128(reinterpret_cast<const __m128i*>(piece) + i));
      }
      return;
    }
  }
#endif
  std::memcpy(to, piece, width * sizeof(T));
}

/// Where the residuals of each group are added up: in row slots[group]. A row
/// from first_stale on is overwritten at the start of its run of visits.
template <typename T>
struct Sums {
  T* rows;
  const int* slots;
  int first_stale;
  const T* zeros;
};

/// Writes the gradient, if the tile has one, and adds each row to its sum.
template <typename Policy, typename T>
KERNELS_KERNEL void SumResiduals(Tile<T> tile, const T* centers,
                                 const Weights<T>* weights, T scale,
                                 Sums<T> sums) {
  const bool stream =
      tile.stride * (tile.end - tile.begin) * sizeof(T) > kStreamBytes &&
      (uintptr_t(tile.gradient) | tile.stride * sizeof(T)) % 64 == 0;
  const auto* visits = tile.visits;
  for (int i = tile.begin; i < tile.end; ++i) {
    const T* x = tile.features + tile.offset(i);
    T* g = tile.gradient ? tile.gradient + tile.offset(i) : nullptr;
    const int label = visits[i].label;
    if (label < 0) {
      if (g) std::fill_n(g, tile.dim, T{0});
      continue;
    }
    const T* c = centers + size_t(label) * tile.dim;
    const Weights<T> weight = weights[i];
    const Upcoming<T> upcoming(tile, i, centers);
    const int slot = sums.slots[visits[i].group];
    T* sum = sums.rows + size_t(slot) * tile.dim;
    const bool stale = slot >= sums.first_stale &&
                       (i == tile.begin || visits[i - 1].label != label);
    const bool alone =
        stale && i + 1 < tile.end && visits[i + 1].label != label;
    const T* next_gradient =
        g && !stream ? tile.gradient + (upcoming.x - tile.features) : nullptr;
    const T* so_far = stale ? sums.zeros : sum;
    ForEachPiece<T>(tile.dim, [&](int d, auto width) {
      __builtin_prefetch(upcoming.x + d);
      // The commit will write it, unless all the threads share this class.
      stale ? Claim(upcoming.c + d) : __builtin_prefetch(upcoming.c + d);
      if (next_gradient) Claim(next_gradient + d);
      const T *a = x + d, *b = c + d, *before = so_far + d;
      T pulled[width], total[width];
#pragma omp simd
      for (int k = 0; k < int{width}; ++k) {
        pulled[k] = scale * weight.template Residual<Policy>(a[k] - b[k]);
        total[k] = before[k] + weight.template Step<Policy>(a[k] - b[k]);
      }
      if (g) Store<width>(pulled, stream, g + d);
      Store<width>(total, stream && alone, sum + d);
    });
  }
  if (stream) std::atomic_thread_fence(std::memory_order_seq_cst);
}

/// Copies between planes of (dim, positions) and rows of (positions, dim), in
/// blocks of 4 x 4. It walks along the planes, which are not in the cache.
template <bool to_rows, typename T>
KERNELS_SIMD_CLONES void Transpose(const T* from, size_t from_stride, T* to,
                                   size_t to_stride, int dim, int positions) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T))));
  for (int d = 0; d < dim; d += 4) {
    for (int p = 0; p < positions; p += 4) {
      const int y = to_rows ? d : p, x = to_rows ? p : d;
      const int height = std::min(4, (to_rows ? dim : positions) - y);
      const int width = std::min(4, (to_rows ? positions : dim) - x);
      const T* in = from + y * from_stride + x;
      T* out = to + x * to_stride + y;
      if (height < 4 || width < 4) {
        for (int i = 0; i < height * width; ++i) {
          out[i % width * to_stride + i / width] =
              in[i / width * from_stride + i % width];
        }
        continue;
      }
      Four v[4];
      for (int i = 0; i < 4; ++i)
        std::memcpy(&v[i], in + i * from_stride, sizeof(Four));
      for (int i = 0; i < 4; ++i) {
        const Four column = {v[0][i], v[1][i], v[2][i], v[3][i]};
        std::memcpy(out + i * to_stride, &column, sizeof(Four));
      }
    }
  }
}

}  // namespace kernels

#endif  // KERNELS_CENTER_LOSS_CPU_KERNELS_HPP_
