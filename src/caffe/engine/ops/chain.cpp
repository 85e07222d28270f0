// BatchNorm, Scale, Eltwise's sum and ReLU or PReLU, alone or as one pass.

#include "caffe/engine/op.hpp"

namespace caffe::engine {

bool Measures(const LayerParameter& layer) {
  return layer.batch_norm_param().has_use_global_stats()
             ? !layer.batch_norm_param().use_global_stats()
             : layer.phase() == TRAIN;
}

ChannelMap Chain::Map(const float* statistics) const {
  ChannelMap map;
  if (norm) {
    map.mean = statistics;
    map.variance = statistics + norm->blobs()[0]->count();
    map.eps = norm->layer_param().batch_norm_param().eps();
  }
  if (scale) map.scale = Data(*scale->blobs()[0]);
  if (scale && scale->blobs().size() > 1) map.bias = Data(*scale->blobs()[1]);
  if (relu) map.slope = relu->layer_param().relu_param().negative_slope();
  if (prelu) map.slopes = Data(*prelu->blobs()[0]);
  return map;
}

void Chain::ReadStatistics(Device& device, float* statistics) const {
  const auto& blobs = norm->blobs();
  const int channels = blobs[0]->count();
  device.ReadStatistics(channels, Data(*blobs[0]), Data(*blobs[1]),
                        Data(*blobs[2]), statistics, statistics + channels);
}

namespace {

class ChainOp : public Op {
 public:
  explicit ChainOp(const Chain& chain)
      : chain_(chain),
        shared_slope_(
            chain.prelu &&
            chain.prelu->layer_param().prelu_param().channel_shared()),
        by_channel_(chain.norm || chain.scale ||
                    (chain.prelu && !shared_slope_)),
        // After a sum, only y tells the side of the bend.
        gates_by_output_(
            chain.relu && (chain.sum || !by_channel_) &&
            chain.relu->layer_param().relu_param().negative_slope() >= 0),
        needs_input_(by_channel_ || chain.prelu ||
                     (chain.relu && !gates_by_output_)) {}

  bool Covers(const std::vector<Dims>& bottoms) override {
    for (Layer<float>* layer : {chain_.norm, chain_.scale, chain_.prelu}) {
      if (layer && by_channel_ &&
          layer->blobs()[0]->count() != bottoms[0].channels) {
        return false;
      }
    }
    return true;
  }

  void Forward(Call& call) override {
    const Dims dims = call.inputs[0].dims;
    format_ = by_channel_ ? call.FormatFor(dims) : call.inputs[0].format;
    const Tensor x = call.Take(0, format_, call.saves && needs_input_);
    const Tensor addend = chain_.sum ? call.Sum(1, format_, false) : Tensor();
    Tensor statistics;
    if (chain_.norm) {
      statistics = Tensor::New(call.device, {2, dims.channels, 1}, {});
      chain_.measures()
          ? BatchStatistics(call, x, statistics.floats())
          : chain_.ReadStatistics(call.device, statistics.floats());
    }
    if (call.saves) saved = {needs_input_ ? x : Tensor(), statistics, {}};
    Tensor& y = call.Make(0, format_, x.spare() ? x : addend);
    const auto map = [this, &device = call.device, x, statistics](
                         const Tensor& addend, const Tensor& y) {
      device.Map(LayoutOf(x), chain_.Map(statistics.floats()), x.values(),
                 addend.values(), y.values());
      return y;
    };
    map(addend, y);
    if (call.saves && gates_by_output_) saved[kOutput] = y;
    if (call.saves && call.once && call.device.recomputes_maps() &&
        needs_input_ && !addend && y.home == Tensor::kPool) {
      y.remake = [map, &device = call.device, dims, format = format_] {
        return map({}, Tensor::New(device, dims, format));
      };
    }
  }

  void Backward(Call& call) override {
    Tensor dy = call.Take(0, format_);
    const void* given = dy.values();
    const Tensor &x = saved[kInput], &y = saved[kOutput];
    Tensor dv = !gates_by_output_ ? std::move(dy)
                : !chain_.sum     ? call.Make(0, format_, dy)
                // The terms' gradients must not be views of one's blob.
                : dy.spare() ? Tensor{dy.dims, format_, dy.memory}
                             : Tensor::New(call.device, dy.dims, format_);
    for (size_t i = needs_input_; i < call.results.size(); ++i) {
      call.results[i].tensor = dv;
    }
    const ChannelMap map = chain_.Map(saved[kStatistics].floats());
    if (!needs_input_) {
      if (!gates_by_output_) return;
      return call.device.MapBackward(LayoutOf(dv), map, false, y.values(),
                                     given, {dv.values()});
    }
    const Tensor& old = call.once && !dv.spare() ? x : dv;
    const ChannelDiffs diffs{
        call.results[0].wanted ? call.Make(0, format_, old).values() : nullptr,
        Gradient(chain_.scale, 0),
        Gradient(chain_.scale, 1),
        Gradient(chain_.prelu, 0),
        y.values(),
        y ? dv.values() : nullptr};
    call.device.MapBackward(LayoutOf(dv), map, diffs.x && chain_.measures(),
                            x.values(), given, diffs);
  }

 private:
  enum { kInput, kStatistics, kOutput };  // The plan replays from the first.

  ChannelLayout LayoutOf(const Tensor& x) const {
    if (by_channel_) return x.layout();
    return {static_cast<int>(x.dims.count()), 1, x.format.type};
  }

  void BatchStatistics(Call& call, const Tensor& x, float* statistics) const {
    RunningStatistics stored;
    if (!call.replay) {
      const auto& blobs = chain_.norm->blobs();
      stored = {MutableData(*blobs[0]), MutableData(*blobs[1]),
                MutableData(*blobs[2]),
                chain_.norm->layer_param()
                    .batch_norm_param()
                    .moving_average_fraction()};
    }
    call.device.BatchStatistics(x.layout(), x.values(), statistics,
                                statistics + x.dims.channels, stored);
  }

  Chain chain_;
  bool shared_slope_, by_channel_, gates_by_output_, needs_input_;
  Format format_;
};

}  // namespace

std::unique_ptr<Op> MakeChain(const Chain& chain) {
  return std::make_unique<ChainOp>(chain);
}

}  // namespace caffe::engine
