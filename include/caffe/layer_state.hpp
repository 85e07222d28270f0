#ifndef CAFFE_LAYER_STATE_HPP_
#define CAFFE_LAYER_STATE_HPP_

#include <string>
#include <vector>

namespace caffe {

/**
 * @brief How a layer updates its own blobs, in place of the solver.
 *
 * Backward adds to a stage. The net commits the stage once a training step: in
 * the solver's update or, if it has no solver, at the end of a backward pass.
 */
class LayerState {
 public:
  virtual ~LayerState() = default;
  /// Empties the stage.
  virtual void Clear() = 0;
  /// If the stage is a gradient, its sum of squares, for clip_gradients.
  virtual double SquaredGradient() { return 0; }
  /// Throws if the stage must not be committed, and takes any memory that
  /// Commit will need. Every state is checked before any is committed.
  virtual void Check() {}
  /// Applies the stage to the blobs, and empties it. It must not refuse.
  virtual void Commit() = 0;
  /// The stage as bytes, for the other replicas.
  virtual std::string Export() = 0;
  /// Replaces the stage with the sum of these, taken in order.
  virtual void Merge(const std::vector<std::string>& stages) = 0;
};

/// A base for a layer whose Forward overwrites its first blob, if it has one.
/// A step that fails puts that blob back.
struct OverwritesWeights {};

}  // namespace caffe

#endif  // CAFFE_LAYER_STATE_HPP_
