#include "centerloss/cpu.hpp"

#include <omp.h>

#include <algorithm>

#include "caffe/util/simd.hpp"

namespace centerloss {
namespace {

// Below this many values for each thread, waking it costs more than it saves.
constexpr size_t kValuesPerThread = 32 << 10;
// Rows that are turned from (dim, inner) to row-major order at a time.
constexpr int kTileRows = 32;

struct Range {
  int begin, end;
  int size() const { return end - begin; }
};

/// Calls work(range) on up to one thread for each `step` of the items.
template <typename Work>
void Split(int items, int step, size_t values, Work work) {
  const int steps = (items - 1) / step + 1;
  const int threads =
      std::min<size_t>({values / kValuesPerThread, size_t(steps),
                        size_t(omp_get_max_threads())});
  if (threads <= 1) return work(Range{0, items});
#pragma omp parallel num_threads(threads)
  {
    const auto edge = [&](int64_t part) -> int {
      return std::min<int64_t>(items,
                               steps * part / omp_get_num_threads() * step);
    };
    work(Range{edge(omp_get_thread_num()), edge(omp_get_thread_num() + 1)});
  }
}

// Centers are scattered over a large table, which the hardware cannot foresee.
template <typename T>
inline void Prefetch(const T* values, int count) {
  const int bytes = std::min<size_t>(count * sizeof(T), 2048);
  for (int at = 0; at < bytes; at += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(values) + at);
  }
}

template <typename T>
inline bool AllZero(const T* values, int count) {
  return std::all_of(values, values + count, [](T v) { return v == 0; });
}

/// Rows of features, `stride` apart, with the centers' matching columns.
template <typename T>
struct Tile {
  const T* features;
  size_t stride;
  Range rows, columns;
};

template <typename T>
CAFFE_SIMD_CLONES void Transpose(const T* __restrict from, size_t from_stride,
                                 int height, int width, T* __restrict to,
                                 size_t to_stride) {
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      to[x * to_stride + y] = from[y * from_stride + x];
    }
  }
}

/// Calls work(tile, gradient) on row-major views of the batch. Per-position
/// features go through a buffer, as does their gradient on its way back.
template <typename T, typename Work>
void ForEachTile(const Batch<T>& batch, Range rows, Range columns, T* gradient,
                 Work work) {
  const size_t dim = batch.dim, inner = batch.inner;
  if (inner == 1) {
    const size_t at = rows.begin * dim + columns.begin;
    return work(Tile<T>{batch.features + at, dim, rows, columns},
                gradient ? gradient + at : nullptr);
  }
  const size_t stride = columns.size() + 16;  // Not a power of two: cache sets.
  std::vector<T> buffer(2 * kTileRows * stride);
  T *in = buffer.data(), *out = in + kTileRows * stride;
  for (int row = rows.begin, count; row < rows.end; row += count) {
    count =
        std::min<int>({kTileRows, rows.end - row, int(inner - row % inner)});
    const size_t at = (row / inner * dim + columns.begin) * inner + row % inner;
    Transpose(batch.features + at, inner, columns.size(), count, in, stride);
    work(Tile<T>{in, stride, {row, row + count}, columns},
         gradient ? out : nullptr);
    if (gradient) {
      Transpose(out, stride, count, columns.size(), gradient + at, inner);
    }
  }
}

template <typename T>
CAFFE_SIMD_CLONES void Distances(Tile<T> tile, const T* centers,
                                 bool first_batch, Row<T>* rows) {
  constexpr int kLanes = 128 / sizeof(T);  // Two chains of the widest vector.
  const int dim = tile.columns.size();
  const T* x = tile.features;
  for (int i = tile.rows.begin; i < tile.rows.end; ++i, x += tile.stride) {
    if (i + 2 < tile.rows.end && rows[i + 2].label >= 0) {
      Prefetch(centers + size_t(rows[i + 2].label) * dim, dim);
    }
    if (rows[i].label < 0) continue;
    const T* c = centers + size_t(rows[i].label) * dim;
    T squared = 0;
    int d = 0;
    if (dim >= kLanes) {
      T lanes[kLanes] = {};
      for (; d + kLanes <= dim; d += kLanes) {
#pragma omp simd
        for (int k = 0; k < kLanes; ++k) {
          lanes[k] += (x[d + k] - c[d + k]) * (x[d + k] - c[d + k]);
        }
      }
#pragma omp simd reduction(+ : squared)
      for (int k = 0; k < kLanes; ++k) squared += lanes[k];
    }
    for (; d < dim; ++d) squared += (x[d] - c[d]) * (x[d] - c[d]);
    rows[i].squared = squared;
    rows[i].waiting = first_batch && AllZero(c, dim);
  }
}

template <typename T>
CAFFE_SIMD_CLONES void Residuals(Tile<T> tile, const T* centers, int dim,
                                 const Row<T>* rows, T scale, T* gradient,
                                 T* sums) {
  const int width = tile.columns.size();
  centers += tile.columns.begin;
  for (int i = tile.rows.begin; i < tile.rows.end; ++i) {
    if (i + 2 < tile.rows.end && rows[i + 2].label >= 0) {
      Prefetch(centers + size_t(rows[i + 2].label) * dim, width);
    }
    const Row<T>& row = rows[i];
    const size_t at = (i - tile.rows.begin) * tile.stride;
    const T* __restrict x = tile.features + at;
    T* __restrict g = gradient ? gradient + at : nullptr;
    if (row.label < 0) {
      if (g) std::fill_n(g, width, T{0});
      continue;
    }
    const T* __restrict c = centers + size_t(row.label) * dim;
    T* __restrict sum =
        sums ? sums + size_t(row.slot) * dim + tile.columns.begin : nullptr;
    const T pull = scale * row.weights.pull, step = row.weights.step;
    const bool opens = row.opens_slot;
    // The compiler makes one branch-free loop for each case.
    for (int d = 0; d < width; ++d) {
      const T residual = x[d] - c[d];
      if (g) g[d] = pull * residual;
      if (sum) sum[d] = opens ? step * residual : sum[d] + step * residual;
    }
  }
}

template <typename T>
CAFFE_SIMD_CLONES void MoveCenters(const Stage<T>& stage, Range slots,
                                   const Rule<T>& rule, T* centers) {
  const int dim = stage.dim();
  for (int i = slots.begin; i < slots.end; ++i) {
    if (i + 2 < slots.end) {
      Prefetch(centers + size_t(stage.slots()[i + 2].label) * dim, dim);
    }
    T* __restrict c = centers + size_t(stage.slots()[i].label) * dim;
    const T* __restrict sum = stage.sum(i);
    const T rate =
        rule.Rate(stage.slots()[i].count, rule.first_batch && AllZero(c, dim));
    for (int d = 0; d < dim; ++d) c[d] += rate * sum[d];
  }
}

}  // namespace

template <typename T>
Totals Cpu<T>::Forward(const Batch<T>& batch, const T* centers) {
  Totals totals{};
  rows_.resize(batch.rows());
  for (int i = 0; i < batch.rows(); ++i) {
    rows_[i].label = rule_.labels.ClassOf(batch.labels[i]);
    totals.bad += rows_[i].label == kBadLabel;
  }
  if (totals.bad) return totals;

  Split(batch.rows(), 1, rows_.size() * batch.dim, [&](Range rows) {
    ForEachTile<T>(batch, rows, {0, batch.dim}, nullptr, [&](Tile<T> tile, T*) {
      Distances(tile, centers, rule_.first_batch, rows_.data());
    });
  });
  for (Row<T>& row : rows_) {
    if (row.label < 0) continue;
    row.weights = rule_.Weigh(row.squared, row.waiting, &totals);
  }
  return totals;
}

template <typename T>
void Cpu<T>::Backward(const Batch<T>& batch, const T* centers, T scale,
                      T* gradient, Stage<T>* stage) {
  if (stage) {
    stage->Reserve(
        std::min<size_t>(rule_.labels.classes, stage->size() + rows_.size()));
    for (Row<T>& row : rows_) {
      if (row.label >= 0)
        row.slot = stage->Count(row.label, 1, &row.opens_slot);
    }
  }
  // Threads split the columns, so each sum adds its rows in batch order, with
  // no locks, and one dominant class does not leave threads idle.
  Split(batch.dim, 128 / sizeof(T), rows_.size() * batch.dim,
        [&](Range columns) {
          ForEachTile(batch, {0, batch.rows()}, columns, gradient,
                      [&](Tile<T> tile, T* out) {
                        Residuals(tile, centers, batch.dim, rows_.data(), scale,
                                  out, stage ? stage->sum(0) : nullptr);
                      });
        });
}

template <typename T>
void Cpu<T>::Commit(const Stage<T>& stage, T* centers) const {
  Split(stage.size(), 1, size_t(stage.size()) * stage.dim(),
        [&](Range slots) { MoveCenters(stage, slots, rule_, centers); });
}

template class Cpu<float>;
template class Cpu<double>;

}  // namespace centerloss
