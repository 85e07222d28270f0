#include <omp.h>

#include <algorithm>
#include <optional>

#include "caffe/engine/op.hpp"

namespace caffe::engine {

std::optional<ConvShape> Convolution::shape() {
  if (num_spatial_axes_ != 2 || channel_axis_ != 1 || force_nd_im2col_)
    return {};
  const auto pair = [](const Blob<int>& values) {
    return Pair{values.cpu_data()[0], values.cpu_data()[1]};
  };
  ConvShape s{num_,
              group_,
              channels_,
              num_output_,
              {input_shape(1), input_shape(2)},
              {output_shape_[0], output_shape_[1]},
              pair(kernel_shape_),
              pair(stride_),
              pair(pad_),
              pair(dilation_)};
  s.bias = bias_term_;
  for (int i = 0; i < 2; ++i) {
    // Caffe's division rounds toward zero, so it gives one output even where
    // the kernel overhangs the padded image. The libraries refuse that.
    if (s.dilation[i] * (s.kernel[i] - 1) >= s.in[i] + 2 * s.pad[i]) return {};
  }
  return s;
}

namespace {

class ConvolutionOp : public Op {
 public:
  ConvolutionOp(Convolution& layer, const Chain& tail, Device& device,
                Type precision)
      : layer_(layer), tail_(tail), device_(device), format_{true, precision} {}

  bool Covers(const std::vector<Dims>&) override {
    return layer_.shape() && device_.CanConvolve(Shape());
  }

  Gradient Forward(Emitter& e) override {
    const Value x = e.Read(0, format_);
    const Value addend = tail_.sum ? e.Sum(1, format_, false) : nullptr;
    const Value y = e.Write(0, format_);
    const std::string tail = tail_.name();
    ConvShape shape = Shape();
    shape.packed = !e.trains && device_.packs_weights();
    if (shape.packed) Prepare(shape);  // Or its weights would split the pool.
    e.Emit("Convolution" + (tail.empty() ? "" : "+" + tail), {x, addend},
           {{y, {addend == x ? nullptr : addend}}}, [=] {
             if (addend) MoveInto(addend, y);
             Convolver& convolver = Prepare(shape);
             const float* bias = !shape.bias     ? nullptr
                                 : shape_.packed ? bias_.data()
                                                 : Weights(&layer_, 1);
             convolver.Forward(Address(x), Weights(&layer_, 0), bias,
                               Address(y));
           });
    const bool learns = Learns(&layer_, 0);
    const auto recompute = learns ? x->recompute : nullptr;
    for (const Value& value : recompute ? x->sources : std::vector{x}) {
      if (learns) e.Save(value);
    }
    return [=](Emitter& e) {
      Backward(e, shape, recompute ? recompute(e) : learns ? x : nullptr);
    };
  }

 private:
  ConvShape Shape() const {
    ConvShape shape = *layer_.shape();
    shape.type = format_.type;
    shape.bias |= tail_.norm || tail_.scale;
    shape.adds = tail_.sum;
    shape.activation = tail_.function;
    return shape;
  }

  /// The convolvers add to what their output holds.
  void MoveInto(const Value& addend, const Value& output) const {
    if (Address(addend) == Address(output)) return;
    device_.Transpose({1, 1, static_cast<int>(addend->dims.count()),
                       format_.type, format_.type},
                      Address(addend), Address(output));
  }

  /// x is null if the weights do not learn.
  void Backward(Emitter& e, ConvShape shape, Value x) {
    const Value dy = e.Read(0, format_);
    if (Learns(&layer_, 1)) {
      e.Emit("bias backward", {dy}, {}, [=] {
         ChannelDiffs diffs;
         diffs.bias = WeightGradient(&layer_, 1);
         device_.MapBackward(dy->by_channel(), {}, false, Address(dy),
                             Address(dy), diffs);
       }).has_effects = true;
    }
    Value addend, &offered = e.outputs[0].addend;
    if (offered && offered != dy && offered->Has(format_) &&
        Prepare(shape).can_add())
      addend.swap(offered);
    const Value dx = e.outputs[0].wanted ? e.Write(0, format_) : nullptr;
    e.Emit("Convolution backward", {x, dy, addend}, {{dx, {addend}}}, [=] {
       if (addend) MoveInto(addend, dx);
       Prepare(shape).Backward(Address(x), Weights(&layer_, 0), Address(dy),
                               Address(dx), bool(addend),
                               x ? WeightGradient(&layer_, 0) : nullptr);
     }).has_effects = bool(x);
  }

  /// Whether anyone may have changed the weights since the last call.
  bool WeightsChanged() {
    const auto holds = [](const Stamp& stamp) { return stamp.Holds(); };
    if (!stamps_.empty() && std::all_of(stamps_.begin(), stamps_.end(), holds))
      return false;
    stamps_.clear();
    for (Layer<float>* layer :
         {static_cast<Layer<float>*>(&layer_), tail_.norm, tail_.scale}) {
      for (size_t i = 0; layer && i < layer->blobs().size(); ++i)
        stamps_.emplace_back(*layer->blobs()[i]);
    }
    return true;
  }

  Convolver& Prepare(ConvShape shape) {
    const bool refolds = shape.packed && WeightsChanged();
    if (refolds) packed_.reset();
    // While a script holds the weights, packing them would be for one pass
    // only.
    if (refolds && tail_.name().empty() && !stamps_[0].Holds())
      shape.packed = false;
    const bool reshaped = !convolver_ || shape.key() != shape_.key() ||
                          threads_ != omp_get_max_threads();
    // A convolver that failed to pack must not be taken for a ready one.
    auto convolver = std::move(convolver_);
    if (shape.packed && !packed_) Fold();
    if (reshaped) convolver = device_.MakeConvolver(shape);
    if (shape.packed && (reshaped || refolds)) convolver->Pack(*packed_);
    shape_ = shape;
    threads_ = omp_get_max_threads();
    return *(convolver_ = std::move(convolver));
  }

  /// gain (w * x + b - mean) + bias = (gain w) * x + gain (b - mean) + bias
  void Fold() {
    const auto& blobs = layer_.blobs();
    const int outputs = blobs[0]->shape(0);
    std::vector<float> statistics(2 * outputs), gains;
    if (tail_.norm) tail_.ReadStatistics(device_, statistics.data());
    const ChannelMap map = tail_.Map(statistics.data());
    bias_.clear();
    for (int c = 0; c < outputs; ++c) {
      const Coefficients k(map, c);
      const float own = blobs.size() > 1 ? blobs[1]->cpu_data()[c] : 0;
      bias_.push_back(k.gain * (own - k.mean) + k.bias);
      gains.push_back(k.gain);
    }
    packed_.emplace(device_.pool, [&blobs, gains] {
      const float* w = blobs[0]->cpu_data();
      std::vector<float> folded(w, w + blobs[0]->count());
      const int64_t each = blobs[0]->count(1);
      for (size_t c = 0; c < gains.size(); ++c) {
        for (int64_t i = c * each; i < (c + 1) * each; ++i)
          folded[i] *= gains[c];
      }
      return folded;
    });
  }

  Convolution& layer_;
  const Chain tail_;
  Device& device_;
  const Format format_;

  std::unique_ptr<Convolver> convolver_;
  ConvShape shape_{};  // What the convolver was made for,
  int threads_ = 0;    // and for how many threads.

  // For inference: the weights with the tail folded in, and the blobs then.
  std::optional<PackedWeights> packed_;
  std::vector<float> bias_;
  std::vector<Stamp> stamps_;
};

}  // namespace

std::unique_ptr<Op> MakeConvolution(Convolution& layer, const Chain& tail,
                                    Device& device, Type precision) {
  return std::make_unique<ConvolutionOp>(layer, tail, device, precision);
}

}  // namespace caffe::engine
