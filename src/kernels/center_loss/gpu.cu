#include <cuda_runtime.h>

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <utility>
#include <vector>

#include "gpu_kernels.cuh"
#include "kernels/center_loss/gpu.hpp"
#include "kernels/launch.cuh"

namespace kernels {
namespace {

constexpr int kMaxBlocks = 1024;
// Up to here the quadratic sort's one launch beats the radix sort's several.
constexpr int kSmallBatch = 4096;

using cuda::Check;
using cuda::Launch;

int DivideUp(int64_t items, int size) { return (items + size - 1) / size; }

int BlocksForWarps(int rows) {
  return std::min(DivideUp(rows, kWarps), kMaxBlocks);
}

int ThreadsForColumns(int dim, int most) {
  return std::min(DivideUp(dim, kWarp) * kWarp, most);
}

/// Device memory that only grows, so a steady batch size allocates nothing.
template <typename T>
class DeviceArray {
 public:
  DeviceArray() = default;
  DeviceArray(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  T* data() const { return data_; }

  /// Drops the contents if it grows.
  T* Fit(size_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      Check(cudaFree(std::exchange(data_, nullptr)));
      Check(cudaMalloc(&data_, count * sizeof(T)));
      capacity_ = count;
    }
    return data_;
  }

  const T* Upload(const T* values, size_t count) {
    Check(cudaMemcpy(Fit(count), values, count * sizeof(T),
                     cudaMemcpyHostToDevice));
    return data_;
  }

  std::vector<T> Download(size_t count) const {
    std::vector<T> values(count);
    Check(cudaMemcpy(values.data(), data_, count * sizeof(T),
                     cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  T* data_ = nullptr;
  size_t capacity_ = 0;
};

template <typename T>
void LaunchTranspose(const T* from, int outer, int height, int width, T* to) {
  const int64_t tiles =
      int64_t{outer} * DivideUp(height, kWarp) * DivideUp(width, kWarp);
  Launch(Transpose<T>, std::min<int64_t>(tiles, 16 * kMaxBlocks), kThreads,
         from, outer, height, width, to);
}

}  // namespace

template <typename T>
struct Gpu<T>::Buffers {
  Buffers() {
    Check(cudaMallocHost(&block_totals, kMaxBlocks * sizeof(Totals)));
  }
  ~Buffers() { cudaFreeHost(block_totals); }

  Sorted SortedRows(int rows) const {
    // Short chunks give a small batch enough blocks to fill the card.
    return {sorted_keys.data(), sorted_rows.data(), rows,
            rows <= kSmallBatch ? 4 : kMaxChunk};
  }

  void Sort(int rows, int classes) {
    sorted_keys.Fit(rows);
    sorted_rows.Fit(rows);
    if (rows <= kSmallBatch) {
      return Launch(SortByRank, BlocksForWarps(rows), kThreads, keys.data(),
                    rows, sorted_keys.data(), sorted_rows.data());
    }
    int bits = 1;
    while (classes >> bits) ++bits;
    size_t bytes = 0;
    const auto sort = [&](void* scratch) {
      Check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys.data(),
                                            sorted_keys.data(), indices.data(),
                                            sorted_rows.data(), rows, 0, bits));
    };
    sort(nullptr);  // Only sets bytes.
    sort(sort_scratch.Fit(bytes));
  }

  // Pinned memory, which the kernel writes directly: no copy is launched.
  Totals* block_totals = nullptr;
  DeviceArray<int> keys, indices, sorted_keys, sorted_rows, slots_used;
  DeviceArray<Weights<T>> weights;
  DeviceArray<T> row_features, row_gradient, sums, slot_sums;
  DeviceArray<int> slot_labels;
  DeviceArray<double> run_counts, slot_counts;
  DeviceArray<char> sort_scratch;
};

template <typename T>
Gpu<T>::Gpu(const Rule<T>& rule) : rule_(rule), buffers_(new Buffers) {}

template <typename T>
Gpu<T>::~Gpu() = default;

template <typename T>
Totals Gpu<T>::Forward(const Batch<T>& batch, const T* centers) {
  Buffers& b = *buffers_;
  const int rows = batch.rows();
  const T* features = batch.features;
  if (batch.inner > 1) {
    LaunchTranspose(features, batch.outer, batch.dim, batch.inner,
                    b.row_features.Fit(size_t(rows) * batch.dim));
    features = b.row_features.data();
  }
  const int blocks = BlocksForWarps(rows);
  const auto kernel = WithPolicy(rule_.distance, [](auto policy) {
    return WeighRows<decltype(policy), T>;
  });
  Launch(kernel, blocks, kThreads, features, batch.labels, batch.weights, rows,
         batch.dim, centers, rule_, b.keys.Fit(rows), b.indices.Fit(rows),
         b.weights.Fit(rows), b.block_totals);
  Check(cudaStreamSynchronize(nullptr));
  Totals totals{};
  for (int i = 0; i < blocks; ++i) totals.Add(b.block_totals[i]);
  return totals;
}

template <typename T>
void Gpu<T>::Backward(const Batch<T>& batch, const T* centers, T scale,
                      T* gradient, bool stage) {
  Buffers& b = *buffers_;
  const int rows = batch.rows(), dim = batch.dim;
  const size_t values = size_t(rows) * dim;
  const bool transposed = batch.inner > 1;
  T* row_gradient =
      gradient && transposed ? b.row_gradient.Fit(values) : gradient;

  b.Sort(rows, rule_.labels.classes);
  const Sorted sorted = b.SortedRows(rows);
  const int threads = ThreadsForColumns(dim, kThreads);
  const dim3 blocks(DivideUp(rows, sorted.chunk),
                    std::min(DivideUp(dim, threads), kMaxBlocks));
  const auto kernel = WithPolicy(rule_.distance, [](auto policy) {
    return SumResiduals<typename decltype(policy)::Residuals, T>;
  });
  Launch(kernel, blocks, threads,
         transposed ? b.row_features.data() : batch.features, dim, centers,
         rule_.labels.classes, sorted, b.weights.data(), scale, row_gradient,
         stage ? b.sums.Fit(values) : nullptr, b.run_counts.Fit(rows));
  if (row_gradient != gradient) {
    LaunchTranspose(row_gradient, batch.outer, batch.inner, dim, gradient);
  }
  staged_rows_ = stage ? rows : 0;
  staged_dim_ = dim;
}

template <typename T>
void Gpu<T>::MoveStage(Stage<T>* stage) {
  Buffers& b = *buffers_;
  const int rows = std::exchange(staged_rows_, 0), dim = staged_dim_;
  const int classes = rule_.labels.classes;
  const size_t most = std::min(rows, classes);
  Check(cudaMemsetAsync(b.slots_used.Fit(1), 0, sizeof(int)));
  Launch(PackRuns<T>, rows, ThreadsForColumns(dim, kThreads / 2),
         b.SortedRows(rows), b.sums.data(), b.run_counts.data(), dim, classes,
         b.slots_used.data(), b.slot_labels.Fit(most), b.slot_counts.Fit(most),
         b.slot_sums.Fit(most * dim));

  const size_t count = b.slots_used.Download(1)[0];
  if (count == 0) return;
  const auto labels = b.slot_labels.Download(count);
  const auto counts = b.slot_counts.Download(count);
  const auto sums = b.slot_sums.Download(count * dim);
  for (size_t i = 0; i < count; ++i) {
    stage->Add(labels[i], counts[i], &sums[i * dim]);
  }
}

template <typename T>
void Gpu<T>::Commit(T* centers) {
  const int rows = std::exchange(staged_rows_, 0);
  Launch(CommitRuns<T>, rows, ThreadsForColumns(staged_dim_, kThreads / 2),
         buffers_->SortedRows(rows), buffers_->sums.data(),
         buffers_->run_counts.data(), staged_dim_, rule_, centers);
}

template <typename T>
void Gpu<T>::Commit(const Stage<T>& stage, T* centers) {
  Buffers& b = *buffers_;
  Launch(CommitSlots<T>, stage.size(),
         ThreadsForColumns(stage.dim(), kThreads / 2),
         b.slot_labels.Upload(stage.labels(), stage.size()),
         b.slot_counts.Upload(stage.counts(), stage.size()),
         b.slot_sums.Upload(stage.sum(0), size_t(stage.size()) * stage.dim()),
         stage.dim(), rule_, centers);
}

template class Gpu<float>;
template class Gpu<double>;

}  // namespace kernels
