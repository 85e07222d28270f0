// An op turns one layer, or several fused ones, into instructions. It runs
// nothing itself, and need not know where its tensors' memory comes from.

#ifndef CAFFE_ENGINE_OP_HPP_
#define CAFFE_ENGINE_OP_HPP_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "caffe/engine/layers.hpp"
#include "caffe/engine/schedule.hpp"

namespace caffe::engine {

/// What an op writes its instructions with, for one direction. Going backward,
/// the inputs are the tops' gradients and the outputs the bottoms'.
class Emitter {
 public:
  struct Output {
    Dims dims;
    bool wanted = true;
    Blob<float>* blob = nullptr;  ///< Where it will be stored, if anywhere.
    /// Another branch's gradient. An op that adds it in resets this.
    Value addend;
    Value value;  ///< The op sets this, most simply by calling Write.
  };

  /// Input i, converted if it has another format.
  Value Read(int i, Format format) { return Convert(inputs[i], format); }
  /// A tensor for output i: its blob itself, if that spares a copy.
  Value Write(int i, Format format);
  Value Temporary(Dims dims, Format format) const {
    return Value(new Tensor{dims, format});
  }
  Value Convert(const Value& value, Format format);
  /// `to` gets the same values, in its own format.
  void Copy(const Value& from, const Value& to);
  /// Adds up the inputs from `first` on. With `is_output`, into output 0.
  Value Sum(int first, Format format, bool is_output);
  /// Keeps a tensor for the backward pass.
  Value Save(const Value& value);

  /// Channels last, in the type that the inputs came in. So only a convolution
  /// rounds to bfloat16, and labels pass any other layer whole.
  Format ChannelsLast() const;

  /// `run` calls the kernel. It may use the addresses of these tensors alone.
  Instruction& Emit(std::string name, std::vector<Value> reads,
                    std::vector<Instruction::Output> writes,
                    std::function<void()> run);

  Schedule& schedule;
  Device& device;
  int layer;
  const LayerParameter& scope;
  bool backward = false;
  bool trains = false;   ///< A backward pass may follow this forward one,
  bool replays = false;  ///< and this one is only for its sake.
  bool shares_memory = false;
  std::vector<Value> inputs;
  std::vector<Output> outputs;
  std::vector<Value> saved;
  /// A saved input from which the fused layers can be replayed one by one.
  Value checkpoint;
};

/// Emits an op's backward pass. It holds the tensors that Forward saved.
using Gradient = std::function<void(Emitter&)>;

class Op {
 public:
  virtual ~Op() = default;

  /// Whether it takes the shapes that its layers have just been given. If not,
  /// Caffe's own code runs them.
  virtual bool Covers(const std::vector<Dims>& bottoms) { return true; }
  virtual Gradient Forward(Emitter& emitter) = 0;
};

/// Whether a BatchNorm uses the batch's own statistics.
bool UsesBatchStatistics(const LayerParameter& layer);

/// Neighbouring layers, in this order, that act on each value by itself. Any
/// may be missing. The first bottom feeds the first; the others are the sum's.
/// Only a ReLU may follow a sum.
struct Chain {
  /// The map of all but the sum. `statistics` holds BatchNorm's means, and then
  /// its variances.
  ChannelMap Map(const float* statistics) const;
  /// Writes BatchNorm's stored statistics there.
  void ReadStatistics(Device& device, float* statistics) const;
  /// The layers' types, such as "BatchNorm+Scale+ReLU".
  std::string name() const;

  Layer<float>*norm = nullptr, *scale = nullptr, *sum = nullptr;
  Layer<float>*activation = nullptr, *prelu = nullptr;
  kernels::Activation function;  ///< The activation's.
};

std::unique_ptr<Op> MakeChain(const Chain& chain);

/// A chain may follow only in inference, where it is folded into the weights.
/// It has no PReLU, and uses stored statistics.
std::unique_ptr<Op> MakeConvolution(Convolution& layer, const Chain& tail,
                                    Device& device, Type precision);

std::unique_ptr<Op> MakePooling(const Pooling& layer);
std::unique_ptr<Op> MakeLayerNorm(Layer<float>& layer);
/// A Scale whose second bottom has a value for each image and channel.
std::unique_ptr<Op> MakeGate();
std::unique_ptr<Op> MakeSplit(const Blob<float>& bottom, const Blobs& tops);
/// Along the channels.
std::unique_ptr<Op> MakeConcatOrSlice(const std::string& type);
std::unique_ptr<Op> MakeShuffleChannel(int groups);

/// Whether a layer, which may be null, has this blob and wants its gradient.
inline bool Learns(Layer<float>* layer, int blob) {
  return layer && blob < layer->blobs().size() &&
         layer->param_propagate_down(blob);
}

// A layer's blob on the current device, for use while an instruction runs.
const float* Weights(Layer<float>* layer, int blob);
/// Null unless the layer Learns it.
float* WeightGradient(Layer<float>* layer, int blob);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_OP_HPP_
