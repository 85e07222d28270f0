#ifndef KERNELS_CENTER_LOSS_GPU_KERNELS_CUH_
#define KERNELS_CENTER_LOSS_GPU_KERNELS_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/center_loss/rule.hpp"

// Features are row-major here. Every sum has a fixed order and no kernel adds
// floating-point numbers atomically, so results repeat bit for bit.
//
// The stage of a batch: rows are sorted by class and cut into chunks, a block
// for each, so that a large class is spread over many blocks. Each run of one
// class within a chunk leaves its sum in the row of `sums` where it starts,
// and the sum of its rows' weights at that place in `run_counts`.
namespace kernels {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kMaxChunk = 64;
constexpr unsigned kAllLanes = 0xffffffffu;

/// The rows of a batch in class order. Ignored rows come last.
struct Sorted {
  const int* keys;
  const int* rows;
  int size;
  int chunk;
};

__device__ inline int Lane() { return threadIdx.x % kWarp; }
__device__ inline int WarpIndex() {
  return blockIdx.x * kWarps + threadIdx.x / kWarp;
}
__device__ inline int WarpCount() { return gridDim.x * kWarps; }

template <typename T>
__device__ T WarpSum(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

/// (outer, height, width) to (outer, width, height), a square tile at a time.
template <typename T>
__global__ void Transpose(const T* __restrict__ from, int outer, int height,
                          int width, T* __restrict__ to) {
  __shared__ T tile[kWarp][kWarp + 1];  // The spare column spreads the banks.
  const int across = (width - 1) / kWarp + 1, down = (height - 1) / kWarp + 1;
  const int warp = threadIdx.x / kWarp, lane = Lane();
  for (int64_t t = blockIdx.x; t < int64_t{outer} * down * across;
       t += gridDim.x) {
    const size_t base = t / across / down * height * width;
    const int64_t x0 = t % across * kWarp, y0 = t / across % down * kWarp;
    for (int y = warp; y < kWarp; y += kWarps) {
      if (y0 + y < height && x0 + lane < width) {
        tile[y][lane] = from[base + (y0 + y) * width + x0 + lane];
      }
    }
    __syncthreads();
    for (int x = warp; x < kWarp; x += kWarps) {
      if (x0 + x < width && y0 + lane < height) {
        to[base + (x0 + x) * height + y0 + lane] = tile[lane][x];
      }
    }
    __syncthreads();
  }
}

/// A batch with its features row by row, and what it is measured against.
template <typename T>
struct Inputs {
  const T *features, *labels, *weights, *centers;
  int count, dim;
  Rule<T> rule;

  /// Ignored and bad rows sort after every class.
  __device__ int Key(int64_t row) const {
    const int label = rule.labels.ClassOf(labels[row]);
    return label < 0 ? rule.labels.classes : label;
  }
};

/// What Backward writes. `gradient` and `sums` may be null.
template <typename T>
struct Outputs {
  T scale;
  T *gradient, *sums;
  double* run_counts;
};

/// A whole warp checks one row, weighs it, and adds it to the totals.
template <typename Policy, typename T>
__device__ Weights<T> WeighRow(const Inputs<T>& in, int64_t row,
                               Totals* totals) {
  const int label = in.rule.labels.ClassOf(in.labels[row]);
  totals->bad += label == kBadLabel;
  if (label < 0) return {0, 0, false};
  const T* __restrict__ x = in.features + row * in.dim;
  const T* __restrict__ c = in.centers + int64_t{label} * in.dim;
  T sums[Policy::kTerms] = {};
  bool zero = true;
#pragma unroll 4
  for (int d = Lane(); d < in.dim; d += kWarp) {
    for (int t = 0; t < Policy::kTerms; ++t) {
      sums[t] += Policy::Term(t, x[d], c[d]);
    }
    zero &= c[d] == 0;
  }
  const bool waiting = __all_sync(kAllLanes, zero) && in.rule.first_batch;
  for (T& sum : sums) sum = WarpSum(sum);
  return in.rule.template Weigh<Policy>(sums, in.weights ? in.weights[row] : 1,
                                        waiting, totals);
}

/// Adds up the totals of the block's warps, for the host to add to the others.
__device__ inline void LeaveTotals(Totals totals, Totals* block_totals) {
  __shared__ Totals warp_totals[kWarps];
  if (Lane() == 0) warp_totals[threadIdx.x / kWarp] = totals;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kWarps; ++warp) totals.Add(warp_totals[warp]);
    block_totals[blockIdx.x] = totals;
  }
}

/// A warp for each row: finds its sort key and weights.
template <typename Policy, typename T>
__global__ void WeighRows(const Inputs<T> in, int* __restrict__ keys,
                          int* __restrict__ indices,
                          Weights<T>* __restrict__ weights,
                          Totals* __restrict__ block_totals) {
  Totals totals{};
  for (int64_t row = WarpIndex(); row < in.count; row += WarpCount()) {
    const Weights<T> weight = WeighRow<Policy>(in, row, &totals);
    if (Lane() == 0) {
      keys[row] = in.Key(row);
      indices[row] = row;
      weights[row] = weight;
    }
  }
  LeaveTotals(totals, block_totals);
}

/// A thread for each row: finds only its sort key.
template <typename T>
__global__ void KeyRows(const Inputs<T> in, int* __restrict__ keys,
                        int* __restrict__ indices) {
  const unsigned row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= in.count) return;
  keys[row] = in.Key(row);
  indices[row] = row;
}

/// A stable sort in one launch, for small batches: a row's place is the number
/// of rows that go before it.
static __global__ void SortByRank(const int* __restrict__ keys, int rows,
                                  int* __restrict__ sorted_keys,
                                  int* __restrict__ sorted_rows) {
  for (int row = WarpIndex(); row < rows; row += WarpCount()) {
    const int key = keys[row];
    int before = 0;
    for (int other = Lane(); other < rows; other += kWarp) {
      before += keys[other] < key || (keys[other] == key && other < row);
    }
    before = WarpSum(before);
    if (Lane() == 0) {
      sorted_keys[before] = key;
      sorted_rows[before] = row;
    }
  }
}

/// One chunk of the sorted rows, in a block's shared memory.
template <typename T>
struct Chunk {
  /// Returns its number of rows. They are there after the next barrier.
  __device__ int Load(Sorted sorted, int first) {
    const int count = min(sorted.chunk, sorted.size - first);
    if (threadIdx.x < count) {
      keys[threadIdx.x] = sorted.keys[first + threadIdx.x];
      rows[threadIdx.x] = sorted.rows[first + threadIdx.x];
    }
    return count;
  }

  /// From each row to the end of its run. Only a run's first place is read.
  __device__ void CountRuns(int count, double* run_counts) const {
    if (threadIdx.x >= count) return;
    double rest = 0;
    for (int i = threadIdx.x; i < count && keys[i] == keys[threadIdx.x]; ++i) {
      rest += weights[i].weight;
    }
    run_counts[threadIdx.x] = rest;
  }

  /// Writes the gradient of rows `begin` to `end`, and adds them to the sums of
  /// their runs. The chunk starts at place `first`. A thread takes a column.
  template <typename Policy>
  __device__ void AddResiduals(const Inputs<T>& in, const Outputs<T>& out,
                               int first, int begin, int end) const {
    const T* __restrict__ features = in.features;
    const T* __restrict__ centers = in.centers;
    T* __restrict__ gradient = out.gradient;
    T* __restrict__ sums = out.sums;
    const int64_t dim = in.dim;
    const int classes = in.rule.labels.classes;
    int run = begin;
    while (run > 0 && keys[run - 1] == keys[begin]) --run;
    const bool goes_on = sums && run < begin && keys[begin] != classes;
    for (int64_t d = blockIdx.y * blockDim.x + threadIdx.x; d < dim;
         d += gridDim.y * blockDim.x) {
      T sum = goes_on ? sums[(first + run) * dim + d] : 0;
      int start = run;
#pragma unroll 4
      for (int i = begin; i < end; ++i) {
        const int64_t at = rows[i] * dim + d;
        const bool ignored = keys[i] == classes;
        const T difference =
            ignored ? 0 : features[at] - centers[keys[i] * dim + d];
        const Weights<T> own = weights[i];
        if (gradient) {
          gradient[at] = out.scale * own.template Residual<Policy>(difference);
        }
        sum += own.template Step<Policy>(difference);
        if (i + 1 == end || keys[i + 1] != keys[i]) {
          if (sums && !ignored) sums[(first + start) * dim + d] = sum;
          sum = 0;
          start = i + 1;
        }
      }
    }
  }

  int keys[kMaxChunk], rows[kMaxChunk];
  Weights<T> weights[kMaxChunk];
};

/// A block for each chunk, and a thread for each column.
template <typename Policy, typename T>
__global__ void SumResiduals(const Inputs<T> in, Sorted sorted,
                             const Weights<T>* __restrict__ weights,
                             const Outputs<T> out) {
  __shared__ Chunk<T> chunk;
  const int first = blockIdx.x * sorted.chunk,
            count = chunk.Load(sorted, first);
  if (threadIdx.x < count) {
    chunk.weights[threadIdx.x] = weights[chunk.rows[threadIdx.x]];
  }
  __syncthreads();
  if (out.sums && blockIdx.y == 0)
    chunk.CountRuns(count, out.run_counts + first);
  chunk.template AddResiduals<Policy>(in, out, first, 0, count);
}

/// WeighRows and SumResiduals in one pass over a batch that outgrows the cache.
/// A block takes a few rows at a time, which it then finds in the cache again.
template <typename Policy, typename T>
__global__ void WeighAndSumResiduals(const Inputs<T> in, Sorted sorted,
                                     Weights<T>* __restrict__ weights,
                                     const Outputs<T> out,
                                     Totals* __restrict__ block_totals) {
  __shared__ Chunk<T> chunk;
  Totals totals{};
  for (int64_t first = blockIdx.x * sorted.chunk; first < sorted.size;
       first += gridDim.x * sorted.chunk) {
    const int count = chunk.Load(sorted, first);
    __syncthreads();
    for (int begin = 0; begin < count; begin += kWarps) {
      const int i = begin + threadIdx.x / kWarp;
      if (i < count) {
        const Weights<T> weight = WeighRow<Policy>(in, chunk.rows[i], &totals);
        if (Lane() == 0) weights[chunk.rows[i]] = chunk.weights[i] = weight;
      }
      __syncthreads();
      chunk.template AddResiduals<typename Policy::Residuals>(
          in, out, first, begin, min(begin + kWarps, count));
    }
    if (out.sums) chunk.CountRuns(count, out.run_counts + first);
    __syncthreads();  // Before the next chunk takes its place.
  }
  LeaveTotals(totals, block_totals);
}

/// The number of rows in the class that starts at this place; 0 if none does.
__device__ inline int ClassSize(Sorted sorted, int classes, int place) {
  const int key = sorted.keys[place];
  if (key == classes || (place > 0 && sorted.keys[place - 1] == key)) return 0;
  // Most classes have few rows, so widen the search before halving it.
  int64_t inside = place, outside = place + 1;
  while (outside < sorted.size && sorted.keys[outside] == key) {
    inside = outside;
    outside = 2 * outside - place;
  }
  if (outside > sorted.size) outside = sorted.size;
  while (outside - inside > 1) {
    const int64_t middle = (inside + outside) / 2;
    (sorted.keys[middle] == key ? inside : outside) = middle;
  }
  return outside - place;
}

/// Column d of a class's residual sum, from the sums of its runs.
template <typename T>
__device__ T ClassSum(const T* __restrict__ sums, int dim, int chunk, int place,
                      int size, int d) {
  T sum = sums[int64_t{place} * dim + d];
#pragma unroll 8
  for (int64_t run = (place / chunk + int64_t{1}) * chunk; run < place + size;
       run += chunk) {
    sum += sums[run * dim + d];
  }
  return sum;
}

/// A whole block moves one center, by the residual sum that column(d) gives.
template <typename T, typename Column>
__device__ void MoveCenter(T* center, int dim, const Rule<T>& rule, T count,
                           Column column) {
  bool waiting = false;
  if (rule.first_batch) {
    bool zero = true;
    for (int d = threadIdx.x; d < dim; d += blockDim.x) zero &= center[d] == 0;
    waiting = __syncthreads_and(zero);
  }
  const T rate = rule.Rate(count, waiting);
#pragma unroll 4
  for (int d = threadIdx.x; d < dim; d += blockDim.x) {
    center[d] += rate * column(d);
  }
}

/// A block for each place: the one where a class starts moves its center.
template <typename T>
__global__ void CommitRuns(Sorted sorted, const T* __restrict__ sums,
                           const double* __restrict__ run_counts, int dim,
                           Rule<T> rule, T* __restrict__ centers) {
  const int place = blockIdx.x;
  const int size = ClassSize(sorted, rule.labels.classes, place);
  if (size == 0) return;
  MoveCenter<T>(
      centers + int64_t{sorted.keys[place]} * dim, dim, rule,
      ClassSum(run_counts, 1, sorted.chunk, place, size, 0),
      [=](int d) { return ClassSum(sums, dim, sorted.chunk, place, size, d); });
}

/// As CommitRuns, but packs each class into a slot. The order of the slots may
/// differ between runs; what each holds does not.
template <typename T>
__global__ void PackRuns(Sorted sorted, const T* __restrict__ sums,
                         const double* __restrict__ run_counts, int dim,
                         int classes, int* slots_used, int* __restrict__ labels,
                         double* __restrict__ counts,
                         T* __restrict__ slot_sums) {
  const int place = blockIdx.x;
  const int size = ClassSize(sorted, classes, place);
  if (size == 0) return;
  __shared__ int slot;
  if (threadIdx.x == 0) {
    slot = atomicAdd(slots_used, 1);
    labels[slot] = sorted.keys[place];
    counts[slot] = ClassSum(run_counts, 1, sorted.chunk, place, size, 0);
  }
  __syncthreads();
  for (int d = threadIdx.x; d < dim; d += blockDim.x) {
    slot_sums[int64_t{slot} * dim + d] =
        ClassSum(sums, dim, sorted.chunk, place, size, d);
  }
}

/// A block for each slot of a host's stage.
template <typename T>
__global__ void CommitSlots(const int* __restrict__ labels,
                            const double* __restrict__ counts,
                            const T* __restrict__ slot_sums, int dim,
                            Rule<T> rule, T* __restrict__ centers) {
  const T* sum = slot_sums + int64_t{blockIdx.x} * dim;
  MoveCenter<T>(centers + int64_t{labels[blockIdx.x]} * dim, dim, rule,
                counts[blockIdx.x], [=](int d) { return sum[d]; });
}

}  // namespace kernels

#endif  // KERNELS_CENTER_LOSS_GPU_KERNELS_CUH_
