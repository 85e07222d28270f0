#ifndef CAFFE_REPLICAS_HPP_
#define CAFFE_REPLICAS_HPP_

#include <string>
#include <vector>

#include "caffe/layer_state.hpp"

namespace caffe {

/**
 * @brief What a rank shares with the others in a step, besides gradients.
 *
 * MPI and NCCL each supply AllGather. Every rank merges the same stages in the
 * same order, so their state blobs stay equal bit for bit.
 */
class Replicas {
 public:
  virtual ~Replicas();

  void BeginStep();
  /// Merges the stages of all ranks. Call it before the solver's update.
  void EndStep(const std::vector<LayerState*>& states);

  /// Every rank's bytes, in rank order; outside a step, only this rank's.
  /// All ranks must call it at the same places.
  static std::vector<std::string> Gather(const std::string& mine);

  /// The divisor of a loss over valid labels: their count, and at least 1.
  /// Within a step it is the mean over the ranks, so that the mean of their
  /// gradients is that of one large batch, wherever the ignored labels fall.
  static double Normalizer(int valid_count);

 protected:
  /// Every rank's bytes, in rank order.
  virtual std::vector<std::string> AllGather(const std::string& mine) = 0;
};

}  // namespace caffe

#endif  // CAFFE_REPLICAS_HPP_
