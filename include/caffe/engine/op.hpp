// An operation computes one layer, or several neighbours at once, on tensors.

#ifndef CAFFE_ENGINE_OP_HPP_
#define CAFFE_ENGINE_OP_HPP_

#include <memory>
#include <vector>

#include "caffe/engine/layers.hpp"
#include "caffe/engine/tensor.hpp"

namespace caffe::engine {

/// One call of an operation. Going backward, the inputs are the tops' gradients
/// and the results the bottoms'.
struct Call {
  struct Result {
    Dims dims;
    bool wanted = true;
    /// The blob that will want it in Caffe's form, if any.
    Blob<float>* blob = nullptr;
    Tensor tensor;
  };

  /// Images have their channels last, in the net's precision. Vectors, such as
  /// features, stay in float.
  Format FormatFor(Dims dims) const;

  /// Takes input i. With `saved`, it will outlive the call.
  Tensor Take(int i, Format format, bool saved = false);

  /// Makes room for result i: in its blob if that spares a copy, or else over
  /// `old` if nobody needs that any more, or else in the pool.
  Tensor& Make(int i, Format format, const Tensor& old = {});

  /// Adds up the inputs from `first` on that are not empty. Unless there is
  /// only one, the sum is result 0 if `last`.
  Tensor Sum(int first, Format format, bool last);

  Device& device;
  Type precision;
  bool backward;
  bool saves = false;   ///< A backward pass may follow this forward one,
  bool replay = false;  ///< and this one is only for its sake.
  bool once = false;  ///< Memory is shared, so only one backward pass follows.
  std::vector<Tensor> inputs;
  std::vector<Result> results;
};

class Op {
 public:
  virtual ~Op() = default;

  /// Whether it takes the shapes that its layers have just been given.
  virtual bool Covers(const std::vector<Dims>& bottoms) { return true; }
  virtual void Forward(Call& call) = 0;
  virtual void Backward(Call& call) = 0;

  /// Whether Backward can add its one result to this, if it finds it there.
  virtual bool AddsTo(const Tensor& gradient) const { return false; }

  /// What Forward leaves for Backward. The plan empties it.
  std::vector<Tensor> saved;
};

/// Whether a BatchNorm uses the batch's own statistics.
bool Measures(const LayerParameter& layer);

/// Neighbouring layers, in this order, that act on each value by itself. Any
/// may be missing. The first bottom feeds the first; the others are the sum's.
struct Chain {
  /// The map of all but the sum. `statistics` has room for a mean and a
  /// variance for each channel, which it leaves unwritten.
  ChannelMap Map(const float* statistics) const;
  /// Writes BatchNorm's stored statistics there.
  void ReadStatistics(Device& device, float* statistics) const;
  bool measures() const { return norm && Measures(norm->layer_param()); }

  Layer<float>*norm = nullptr, *scale = nullptr, *sum = nullptr;
  Layer<float>*relu = nullptr, *prelu = nullptr;
};

std::unique_ptr<Op> MakeChain(const Chain& chain);

/// Only where the device packs weights may a chain follow, folded into them.
/// It has no PReLU, and measures nothing.
std::unique_ptr<Op> MakeConvolution(Convolution& layer, const Chain& tail,
                                    Device& device, Type precision);

std::unique_ptr<Op> MakePooling(const Pooling& layer);
std::unique_ptr<Op> MakeSplit(const Blob<float>& bottom, const Blobs& tops);

/// Concat or Slice, along the channels.
std::unique_ptr<Op> MakeRegrouping();

/// Deals each pixel's channels out from `groups` runs, one from each in turn.
std::unique_ptr<Op> MakeShuffle(int groups);

/// Where the gradient of a layer's blob goes, or null if it is not wanted.
inline float* Gradient(Layer<float>* layer, int blob) {
  const bool wanted = layer && blob < layer->blobs().size() &&
                      layer->param_propagate_down(blob);
  return wanted ? MutableDiff(*layer->blobs()[blob]) : nullptr;
}

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_OP_HPP_
