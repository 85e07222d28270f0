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

  /// Sizes the arrays that both passes need. Forward `transposes` the features.
  Inputs<T> InputsOf(const Batch<T>& batch, const T* centers,
                     const Rule<T>& rule, bool transposes) {
    const int rows = batch.rows();
    const T* features = batch.features;
    if (batch.inner > 1) {
      T* by_rows = row_features.Fit(size_t(rows) * batch.dim);
      if (transposes)
        LaunchTranspose(features, batch.outer, batch.dim, batch.inner, by_rows);
      features = by_rows;
    }
    keys.Fit(rows);
    indices.Fit(rows);
    weights.Fit(rows);
    return {features, batch.labels, batch.weights, centers,
            rows,     batch.dim,    rule};
  }

  /// Calls write(outputs), and puts the gradient in the features' layout.
  template <typename Write>
  void WriteOutputs(const Batch<T>& batch, T scale, T* gradient, bool stage,
                    Write write) {
    const size_t values = size_t(batch.rows()) * batch.dim;
    T* by_rows =
        gradient && batch.inner > 1 ? row_gradient.Fit(values) : gradient;
    write(Outputs<T>{scale, by_rows, stage ? sums.Fit(values) : nullptr,
                     run_counts.Fit(batch.rows())});
    if (by_rows != gradient) {
      LaunchTranspose(by_rows, batch.outer, batch.inner, batch.dim, gradient);
    }
  }

  DeviceArray<Totals> block_totals;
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
PartialTotals Gpu<T>::Forward(const Batch<T>& batch, const T* centers) {
  Buffers& b = *buffers_;
  const Inputs<T> in = b.InputsOf(batch, centers, rule_, true);
  const int blocks = BlocksForWarps(in.count);
  const auto kernel = WithPolicy(rule_.distance, [](auto policy) {
    return WeighRows<decltype(policy), T>;
  });
  Launch(kernel, blocks, kThreads, in, b.keys.data(), b.indices.data(),
         b.weights.data(), b.block_totals.Fit(blocks));
  return {b.block_totals.data(), blocks};
}

template <typename T>
void Gpu<T>::Backward(const Batch<T>& batch, const T* centers, T scale,
                      T* gradient, bool stage) {
  Buffers& b = *buffers_;
  const Inputs<T> in = b.InputsOf(batch, centers, rule_, false);
  b.Sort(in.count, rule_.labels.classes);
  const Sorted sorted = b.SortedRows(in.count);
  const int threads =
      ThreadsForColumns(std::max(in.dim, sorted.chunk), kThreads);
  const dim3 blocks(DivideUp(in.count, sorted.chunk),
                    std::min(DivideUp(in.dim, threads), kMaxBlocks));
  const auto kernel = WithPolicy(rule_.distance, [](auto policy) {
    return SumResiduals<typename decltype(policy)::Residuals, T>;
  });
  b.WriteOutputs(batch, scale, gradient, stage, [&](const Outputs<T>& out) {
    Launch(kernel, blocks, threads, in, sorted, b.weights.data(), out);
  });
  if (stage) KeepStage(batch);
}

template <typename T>
PartialTotals Gpu<T>::ForwardAndBackward(const Batch<T>& batch,
                                         const T* centers, T scale, T* gradient,
                                         bool stage) {
  Buffers& b = *buffers_;
  const Inputs<T> in = b.InputsOf(batch, centers, rule_, true);
  Launch(KeyRows<T>, DivideUp(in.count, kThreads), kThreads, in, b.keys.data(),
         b.indices.data());
  b.Sort(in.count, rule_.labels.classes);
  const Sorted sorted = b.SortedRows(in.count);
  const int blocks = std::min(DivideUp(in.count, sorted.chunk), 2 * kMaxBlocks);
  const auto kernel = WithPolicy(rule_.distance, [](auto policy) {
    return WeighAndSumResiduals<decltype(policy), T>;
  });
  b.WriteOutputs(batch, scale, gradient, stage, [&](const Outputs<T>& out) {
    Launch(kernel, blocks, kThreads, in, sorted, b.weights.data(), out,
           b.block_totals.Fit(blocks));
  });
  return {b.block_totals.data(), blocks};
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
