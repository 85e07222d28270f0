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
constexpr int kMaxChunk = 32;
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

/// A warp for each row: checks its label, and finds its sort key and weights.
/// Each block leaves its totals for the host to add.
template <typename Policy, typename T>
__global__ void WeighRows(const T* __restrict__ features,
                          const T* __restrict__ labels,
                          const T* __restrict__ row_weights, int rows, int dim,
                          const T* __restrict__ centers, Rule<T> rule,
                          int* __restrict__ keys, int* __restrict__ indices,
                          Weights<T>* __restrict__ weights,
                          Totals* __restrict__ block_totals) {
  Totals totals{};
  for (int64_t row = WarpIndex(); row < rows; row += WarpCount()) {
    const int label = rule.labels.ClassOf(labels[row]);
    Weights<T> weight{0, 0, false};
    if (label >= 0) {
      const T* x = features + row * dim;
      const T* c = centers + int64_t{label} * dim;
      T sums[Policy::kTerms] = {};
      bool zero = true;
#pragma unroll 4
      for (int d = Lane(); d < dim; d += kWarp) {
        for (int t = 0; t < Policy::kTerms; ++t) {
          sums[t] += Policy::Term(t, x[d], c[d]);
        }
        zero &= c[d] == 0;
      }
      const bool waiting = __all_sync(kAllLanes, zero) && rule.first_batch;
      for (T& sum : sums) sum = WarpSum(sum);
      weight = rule.template Weigh<Policy>(
          sums, row_weights ? row_weights[row] : 1, waiting, &totals);
    }
    totals.bad += label == kBadLabel;
    if (Lane() == 0) {
      keys[row] = label < 0 ? rule.labels.classes : label;
      indices[row] = row;
      weights[row] = weight;
    }
  }
  __shared__ Totals warp_totals[kWarps];
  if (Lane() == 0) warp_totals[threadIdx.x / kWarp] = totals;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kWarps; ++warp) totals.Add(warp_totals[warp]);
    block_totals[blockIdx.x] = totals;
  }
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

/// A block for each chunk, and a thread for each column: writes the gradient
/// and the sums of the runs. Either may be null.
template <typename Policy, typename T>
__global__ void SumResiduals(const T* __restrict__ features, int dim,
                             const T* __restrict__ centers, int classes,
                             Sorted sorted,
                             const Weights<T>* __restrict__ weights, T scale,
                             T* __restrict__ gradient, T* __restrict__ sums,
                             double* __restrict__ run_counts) {
  __shared__ int keys[kMaxChunk], rows[kMaxChunk];
  __shared__ Weights<T> weight[kMaxChunk];
  const int first = blockIdx.x * sorted.chunk;
  const int count = min(sorted.chunk, sorted.size - first);
  if (threadIdx.x < count) {
    keys[threadIdx.x] = sorted.keys[first + threadIdx.x];
    rows[threadIdx.x] = sorted.rows[first + threadIdx.x];
    weight[threadIdx.x] = weights[rows[threadIdx.x]];
  }
  __syncthreads();
  if (sums && blockIdx.y == 0 && threadIdx.x < count) {
    // From each row to the end of its run. Only a run's first place is read.
    double rest = 0;
    for (int i = threadIdx.x; i < count && keys[i] == keys[threadIdx.x]; ++i) {
      rest += weight[i].weight;
    }
    run_counts[first + threadIdx.x] = rest;
  }
  for (int d = blockIdx.y * blockDim.x + threadIdx.x; d < dim;
       d += gridDim.y * blockDim.x) {
    T sum = 0;
    int start = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const int64_t at = int64_t{rows[i]} * dim + d;
      const bool ignored = keys[i] == classes;
      const T difference =
          ignored ? 0 : features[at] - centers[int64_t{keys[i]} * dim + d];
      const Weights<T> own = weight[i];
      if (gradient)
        gradient[at] = scale * own.template Residual<Policy>(difference);
      sum += own.template Step<Policy>(difference);
      if (i + 1 == count || keys[i + 1] != keys[i]) {
        if (sums && !ignored) sums[int64_t{first + start} * dim + d] = sum;
        sum = 0;
        start = i + 1;
      }
    }
  }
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
