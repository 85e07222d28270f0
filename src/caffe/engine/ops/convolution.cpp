#include <omp.h>

#include <optional>
#include <tuple>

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

/// Changes whenever a blob's values may have.
using Stamp = std::tuple<shared_ptr<SyncedMemory>, const void*, size_t>;

/// Nothing if someone else, such as an array, holds one and may write unseen.
std::vector<Stamp> StampsOf(std::initializer_list<Layer<float>*> layers) {
  std::vector<Stamp> stamps;
  for (Layer<float>* layer : layers) {
    for (size_t i = 0; layer && i < layer->blobs().size(); ++i) {
      const shared_ptr<SyncedMemory>& memory = layer->blobs()[i]->data();
      stamps.emplace_back(memory, memory->cpu_data(), memory->writes());
      if (memory->cpu_owner().use_count() != 1) return {};
    }
  }
  return stamps;
}

class ConvolutionOp : public Op {
 public:
  ConvolutionOp(Convolution& layer, const Chain& tail, Device& device,
                Type precision)
      : layer_(layer), tail_(tail), device_(device), format_{true, precision} {}

  bool Covers(const std::vector<Dims>&) override {
    stamps_.clear();
    if (device_.packs_weights()) {
      stamps_ = StampsOf({&layer_, tail_.norm, tail_.scale});
    }
    const bool alone = !(tail_.norm || tail_.scale || tail_.sum || tail_.relu);
    std::optional<ConvShape> shape = layer_.shape();
    if (!shape) return false;
    shape->adds = tail_.sum;
    shape->type = format_.type;
    return (alone || !stamps_.empty()) && device_.CanConvolve(*shape);
  }

  void Forward(Call& call) override {
    const Tensor x = call.Take(0, format_);
    Prepare(call);
    const Tensor addend = tail_.sum ? call.Sum(1, format_, false) : Tensor();
    const Tensor& y = call.Make(0, format_, addend);
    if (addend && addend.values() != y.values()) addend.CopyTo(call.device, y);
    const float* bias = !shape_.bias    ? nullptr
                        : shape_.packed ? bias_.data()
                                        : Data(*layer_.blobs()[1]);
    convolver_->Forward(x.values(), Data(*layer_.blobs()[0]), bias, y.values());
    if (call.saves) saved = {x};
    if (call.saves && x.remake) saved[0].memory.reset();
  }

  void Backward(Call& call) override {
    const Tensor dy = call.Take(0, format_);
    ChannelDiffs diffs;
    diffs.bias = Gradient(&layer_, 1);
    if (diffs.bias) {
      call.device.MapBackward(dy.layout(), {}, false, dy.values(), dy.values(),
                              diffs);
    }
    Tensor& dx = call.results[0].tensor;
    const bool adds = bool(dx);
    if (call.results[0].wanted && !adds) call.Make(0, format_);
    float* dw = Gradient(&layer_, 0);
    const Tensor x = dw && !saved[0] ? saved[0].remake() : saved[0];
    convolver_->Backward(x.values(), Data(*layer_.blobs()[0]), dy.values(),
                         dx.values(), adds, dw);
  }

  bool AddsTo(const Tensor& gradient) const override {
    return convolver_->can_add() && gradient.Has(format_);
  }

 private:
  void Prepare(Call& call) {
    ConvShape shape = *layer_.shape();
    shape.type = call.precision;
    shape.packed = !call.saves && !stamps_.empty();
    shape.bias |= tail_.norm || tail_.scale;
    shape.adds = tail_.sum;
    if (tail_.relu) {
      shape.slope = tail_.relu->layer_param().relu_param().negative_slope();
    }
    const bool reshaped = !convolver_ || shape.key() != shape_.key() ||
                          threads_ != omp_get_max_threads();
    const bool refolded = shape.packed && stamps_ != folded_;
    if (refolded) Fold(call.device);
    // A convolver that failed to pack must not be taken for a ready one.
    auto convolver = std::move(convolver_);
    if (reshaped) convolver = call.device.MakeConvolver(shape);
    if (shape.packed && (reshaped || refolded)) convolver->Pack(*packed_);
    convolver_ = std::move(convolver);
    shape_ = shape;
    threads_ = omp_get_max_threads();
  }

  /// gain (w * x + b - mean) + bias = (gain w) * x + gain (b - mean) + bias
  void Fold(Device& device) {
    const auto& blobs = layer_.blobs();
    const int outputs = blobs[0]->shape(0);
    std::vector<float> statistics(2 * outputs), gains;
    if (tail_.norm) tail_.ReadStatistics(device, statistics.data());
    const ChannelMap map = tail_.Map(statistics.data());
    bias_.clear();
    for (int c = 0; c < outputs; ++c) {
      const Coefficients k(map, c);
      const float own = blobs.size() > 1 ? blobs[1]->cpu_data()[c] : 0;
      bias_.push_back(k.gain * (own - k.mean) + k.bias);
      gains.push_back(k.gain);
    }
    packed_.emplace(device.pool, [&blobs, gains] {
      const float* w = blobs[0]->cpu_data();
      std::vector<float> folded(w, w + blobs[0]->count());
      const int64_t each = blobs[0]->count(1);
      for (size_t c = 0; c < gains.size(); ++c) {
        for (int64_t i = c * each; i < (c + 1) * each; ++i)
          folded[i] *= gains[c];
      }
      return folded;
    });
    folded_ = stamps_;
  }

  Convolution& layer_;
  Chain tail_;
  Device& device_;
  Format format_;
  ConvShape shape_{};  // What the convolver was made for,
  int threads_ = 0;    // and for how many threads.
  std::unique_ptr<Convolver> convolver_;
  std::vector<Stamp> stamps_, folded_;  // Now, and when packed_ was made.
  std::optional<PackedWeights> packed_;
  std::vector<float> bias_;
};

}  // namespace

std::unique_ptr<Op> MakeConvolution(Convolution& layer, const Chain& tail,
                                    Device& device, Type precision) {
  return std::make_unique<ConvolutionOp>(layer, tail, device, precision);
}

}  // namespace caffe::engine
