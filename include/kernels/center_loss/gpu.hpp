#ifndef KERNELS_CENTER_LOSS_GPU_HPP_
#define KERNELS_CENTER_LOSS_GPU_HPP_

#include <memory>

#include "kernels/center_loss/rule.hpp"
#include "kernels/center_loss/stage.hpp"

namespace kernels {

/// Up to so many rows, a quadratic sort's one launch beats a radix sort's
/// several, and the features stay in the cache between the two passes.
constexpr int kSmallBatch = 4096;

/// What Forward finds, in parts that are still on the device.
struct PartialTotals {
  const Totals* parts;
  int count;

  Totals Sum(const Totals* host_copy) const {
    Totals totals{};
    for (int i = 0; i < count; ++i) totals.Add(host_copy[i]);
    return totals;
  }
};

/**
 * The CUDA kernels; all pointers are on the device. A step is four kernels at
 * batch sizes.
 *
 * The device holds the stage of one Backward. Several (iter_size, replicas)
 * are summed in a host Stage.
 */
template <typename T>
class Gpu {
 public:
  explicit Gpu(const Rule<T>& rule);
  ~Gpu();

  PartialTotals Forward(const Batch<T>& batch, const T* centers);
  /// As Cpu::Backward. The device's stage must be empty.
  void Backward(const Batch<T>& batch, const T* centers, T scale, T* gradient,
                bool stage);

  /// Both at once, which reads the features and the centers only once. The
  /// stage must be empty, and stays so until KeepStage. Backward may follow
  /// instead.
  PartialTotals ForwardAndBackward(const Batch<T>& batch, const T* centers,
                                   T scale, T* gradient, bool stage);
  void KeepStage(const Batch<T>& batch) {
    staged_rows_ = batch.rows();
    staged_dim_ = batch.dim;
  }

  bool has_stage() const { return staged_rows_ > 0; }
  void ClearStage() { staged_rows_ = 0; }
  /// Adds the device's stage to the host's, and empties it.
  void MoveStage(Stage<T>* stage);
  /// Commits the device's stage, and empties it.
  void Commit(T* centers);
  void Commit(const Stage<T>& stage, T* centers);

 private:
  struct Buffers;

  Rule<T> rule_;
  std::unique_ptr<Buffers> buffers_;
  int staged_rows_ = 0;
  int staged_dim_ = 0;
};

}  // namespace kernels

#endif  // KERNELS_CENTER_LOSS_GPU_HPP_
