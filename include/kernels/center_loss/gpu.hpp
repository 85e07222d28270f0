#ifndef KERNELS_CENTER_LOSS_GPU_HPP_
#define KERNELS_CENTER_LOSS_GPU_HPP_

#include <memory>

#include "kernels/center_loss/rule.hpp"
#include "kernels/center_loss/stage.hpp"

namespace kernels {

/**
 * The CUDA kernels; all pointers are on the device. A step is four launches at
 * batch sizes, and one wait: for the totals, which carry the label check.
 *
 * The device holds the stage of one Backward. Several (iter_size, replicas)
 * are summed in a host Stage.
 */
template <typename T>
class Gpu {
 public:
  explicit Gpu(const Rule<T>& rule);
  ~Gpu();

  Totals Forward(const Batch<T>& batch, const T* centers);
  /// As Cpu::Backward. The device's stage must be empty.
  void Backward(const Batch<T>& batch, const T* centers, T scale, T* gradient,
                bool stage);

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
