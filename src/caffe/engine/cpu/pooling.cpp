// Pooling on the CPU, a block of channels at a time.

#include <algorithm>
#include <cfloat>
#include <vector>

#include "caffe/engine/cpu/cpu_device.hpp"
#include "kernels/compiler.hpp"

namespace caffe::engine {
namespace {

constexpr int kBlock = 32;

/// Calls body(first channel, size). A constant size keeps a block in registers,
/// so the last overlaps the one before it.
template <typename Body>
KERNELS_INLINE void ForEachBlock(int channels, const Body& body) {
  const auto in_blocks = [&](int size) KERNELS_INLINED {
    for (int c = 0; c < channels; c += size)
      body(std::min(c, channels - size), size);
  };
  channels >= kBlock       ? in_blocks(kBlock)
  : channels >= kBlock / 2 ? in_blocks(kBlock / 2)
                           : body(0, channels);
}

/// Output (i, j) of an image, for `size` channels.
template <bool kMaximum, bool kArgmax, typename T>
KERNELS_INLINE void PoolBlock(const PoolingShape& s, int i, int j, int size,
                              const T* x, T* y, Argmax* argmax) {
  const Range rows = s.rows.Inputs(i), columns = s.columns.Inputs(j);
  const bool empty = rows.begin >= rows.end || columns.begin >= columns.end;
  alignas(64) float result[kBlock];
  alignas(64) int winner[kBlock];
  std::fill_n(result, size, kMaximum && !empty ? -FLT_MAX : 0);
  std::fill_n(winner, size, kNoArgmax);
  for (int64_t h = rows.begin; h < rows.end; ++h) {
    for (int w = columns.begin; w < columns.end; ++w) {
      const T* pixel = x + (h * s.columns.in + w) * s.channels;
      const int place = s.Place(i, j, h, w);
#pragma omp simd
      for (int c = 0; c < size; ++c) {
        const float value = Load(pixel[c]), old = result[c];
        if (kArgmax) winner[c] += (place - winner[c]) & -int{value > old};
        result[c] = !kMaximum ? old + value : value > old ? value : old;
      }
    }
  }
  const float share = kMaximum ? 1 : s.Share(i, j);
#pragma omp simd
  for (int c = 0; c < size; ++c) Store(result[c] * share, y[c]);
  if (!kArgmax) return;
#pragma omp simd
  for (int c = 0; c < size; ++c) argmax[c] = winner[c];
}

template <bool kMaximum, bool kArgmax, typename T>
KERNELS_SIMD_CLONES void PoolRow(const PoolingShape s, int64_t row, const T* x,
                                 T* y, Argmax* argmax) {
  const int i = row % s.rows.out;
  x += row / s.rows.out * s.rows.in * s.columns.in * s.channels;
  for (int j = 0; j < s.columns.out; ++j) {
    ForEachBlock(s.channels, [&](int c, int size) KERNELS_INLINED {
      const int64_t at = (row * s.columns.out + j) * s.channels + c;
      PoolBlock<kMaximum, kArgmax>(s, i, j, size, x + c, y + at,
                                   kArgmax ? argmax + at : nullptr);
    });
  }
}

/// The gradient of input (h, w), from the outputs whose windows hold it.
template <bool kMaximum, typename T>
KERNELS_INLINE void GatherBlock(const PoolingShape& s, int h, int w, Range rows,
                                Range columns, int size, int64_t first,
                                const T* dy, const Argmax* argmax, T* dx) {
  alignas(64) float sum[kBlock];
  std::fill_n(sum, size, 0.f);
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    for (int j = columns.begin; j < columns.end; ++j) {
      const int64_t at = first + (i * s.columns.out + j) * s.channels;
      const int place = s.Place(i, j, h, w);
      const float share = kMaximum ? 1 : s.Share(i, j);
#pragma omp simd
      for (int c = 0; c < size; ++c) {
        const float diff = Load(dy[at + c]);
        sum[c] += !kMaximum || argmax[at + c] == place ? diff * share : 0;
      }
    }
  }
#pragma omp simd
  for (int c = 0; c < size; ++c) Store(sum[c], dx[c]);
}

template <bool kMaximum, typename T>
KERNELS_SIMD_CLONES void GatherRow(const PoolingShape s, int64_t row,
                                   const Range* columns, const T* dy,
                                   const Argmax* argmax, T* dx) {
  const int h = row % s.rows.in;
  const Range rows = s.rows.Outputs(h);
  const int64_t first =
      row / s.rows.in * s.rows.out * s.columns.out * s.channels;
  for (int w = 0; w < s.columns.in; ++w) {
    ForEachBlock(s.channels, [&](int c, int size) KERNELS_INLINED {
      GatherBlock<kMaximum>(s, h, w, rows, columns[w], size, first + c, dy,
                            argmax,
                            dx + (row * s.columns.in + w) * s.channels + c);
    });
  }
}

/// Calls body(row, T()) for `rows` rows of each image.
template <typename Body>
void ForEachRow(const PoolingShape& s, int64_t rows, const Body& body) {
  const int64_t inputs =
      int64_t{s.images} * s.rows.in * s.columns.in * s.channels;
  WithType(s.type, [&](auto type) {
    ParallelFor(s.images * rows, inputs, [&](int64_t i) { body(i, type); });
  });
}

}  // namespace

void CpuDevice::PoolingForward(const PoolingShape& s, const void* x, void* y,
                               Argmax* argmax) {
  ForEachRow(s, s.rows.out, [&](int64_t row, auto type) {
    using T = decltype(type);
    const T* in = static_cast<const T*>(x);
    T* out = static_cast<T*>(y);
    s.kind == s.kAverage ? PoolRow<false, false>(s, row, in, out, argmax)
    : argmax             ? PoolRow<true, true>(s, row, in, out, argmax)
                         : PoolRow<true, false>(s, row, in, out, argmax);
  });
}

void CpuDevice::PoolingBackward(const PoolingShape& s, const void* dy,
                                const Argmax* argmax, void* dx) {
  std::vector<Range> columns;
  for (int w = 0; w < s.columns.in; ++w)
    columns.push_back(s.columns.Outputs(w));
  ForEachRow(s, s.rows.in, [&](int64_t row, auto type) {
    using T = decltype(type);
    const T* in = static_cast<const T*>(dy);
    T* out = static_cast<T*>(dx);
    s.kind == s.kMaximum
        ? GatherRow<true>(s, row, columns.data(), in, argmax, out)
        : GatherRow<false>(s, row, columns.data(), in, argmax, out);
  });
}

}  // namespace caffe::engine
