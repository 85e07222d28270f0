// BatchNorm, Scale, Eltwise's sum and an activation, alone or as one pass.

#include "caffe/engine/op.hpp"
#include "caffe/layers/rows.hpp"

namespace caffe::engine {

bool UsesBatchStatistics(const LayerParameter& layer) {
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
  if (scale) map.scale = Weights(scale, 0);
  if (scale && scale->blobs().size() > 1) map.bias = Weights(scale, 1);
  if (prelu) map.slopes = Weights(prelu, 0);
  map.activation = function;
  return map;
}

void Chain::ReadStatistics(Device& device, float* statistics) const {
  const int channels = norm->blobs()[0]->count();
  device.ReadStatistics(channels, Weights(norm, 0), Weights(norm, 1),
                        Weights(norm, 2), statistics, statistics + channels);
}

std::string Chain::name() const {
  std::string name;
  for (Layer<float>* layer : {norm, scale, sum, activation, prelu}) {
    if (layer) name += (name.empty() ? "" : "+") + string(layer->type());
  }
  return name;
}

namespace {

class ChainOp : public Op {
 public:
  explicit ChainOp(const Chain& chain)
      : chain_(chain),
        by_channel_(
            chain.norm || chain.scale ||
            (chain.prelu &&
             !chain.prelu->layer_param().prelu_param().channel_shared())),
        rectifies_(chain.function.row == kernels::kRelu),
        // The addend is not saved, so after a sum the ReLU's mask must come
        // from the output. A lone ReLU does the same, as the next layer saves
        // that too.
        masks_by_output_(chain.activation && rectifies_ &&
                         chain.function.a >= 0 && (chain.sum || !by_channel_)),
        needs_input_(by_channel_ || chain.prelu ||
                     (chain.activation && !masks_by_output_)) {}

  bool Covers(const std::vector<Dims>& bottoms) override {
    for (Layer<float>* layer : {chain_.norm, chain_.scale, chain_.prelu}) {
      if (layer && by_channel_ &&
          layer->blobs()[0]->count() != bottoms[0].channels)
        return false;
    }
    return true;
  }

  Gradient Forward(Emitter& e) override {
    const Format format = by_channel_ ? e.ChannelsLast() : e.inputs[0]->format;
    Value x = e.Read(0, format);
    // Here Caffe's layers keep a copy, which no later write to the blob
    // changes.
    const bool in_place = e.scope.bottom(0) == e.scope.top(0);
    if (e.trains && needs_input_ && x->blob && (chain_.norm || in_place)) {
      e.Copy(e.inputs[0], x = e.Temporary(x->dims, format));
    }
    const Value addend = chain_.sum ? e.Sum(1, format, false) : nullptr;
    const Value statistics = chain_.norm ? e.Save(Statistics(e, x)) : nullptr;
    const Value y = Map(e, x, statistics, addend, e.Write(0, format));
    if (needs_input_) e.checkpoint = e.Save(x);
    if (masks_by_output_) e.Save(y);
    if (e.trains && e.shares_memory && e.device.recomputes_maps() &&
        rectifies_ && needs_input_ && !addend && !y->blob) {
      y->sources = {x, statistics};
      y->recompute = [=](Emitter& e) {
        return Map(e, x, statistics, nullptr, e.Temporary(x->dims, format));
      };
    }
    return [=](Emitter& e) { Backward(e, format, x, statistics, y); };
  }

 private:
  ChannelLayout LayoutOf(const Value& x) const {
    return by_channel_ ? x->by_channel() : x->flat();
  }
  bool batch_statistics() const {
    return chain_.norm && UsesBatchStatistics(chain_.norm->layer_param());
  }

  Value Statistics(Emitter& e, const Value& x) const {
    const Value statistics = e.Temporary({2, x->dims.channels, 1}, {});
    Device& device = e.device;
    if (!batch_statistics()) {
      e.Emit("stored statistics", {}, {{statistics}}, [=, &device] {
        chain_.ReadStatistics(device, Address<float>(statistics));
      });
      return statistics;
    }
    e.Emit("batch statistics", {x}, {{statistics}},
           [=, &device, updates = !e.replays] {
             const auto blob = [&](int i) {
               return rows::MutableData(chain_.norm->blobs()[i].get());
             };
             const float decay = chain_.norm->layer_param()
                                     .batch_norm_param()
                                     .moving_average_fraction();
             float* mean = Address<float>(statistics);
             device.BatchStatistics(
                 x->by_channel(), Address(x), mean, mean + x->dims.channels,
                 updates ? RunningStatistics{blob(0), blob(1), blob(2), decay}
                         : RunningStatistics());
           })
        .has_effects = !e.replays;
    return statistics;
  }

  Value Map(Emitter& e, Value x, Value statistics, Value addend,
            Value y) const {
    e.Emit(chain_.name(), {x, statistics, addend}, {{y, {x, addend}}},
           [=, &device = e.device] {
             device.Map(LayoutOf(x), chain_.Map(Address<float>(statistics)),
                        Address(x), Address(addend), Address(y));
           });
    return y;
  }

  /// dv is the gradient at the activation's input, and so the addends' too.
  void Backward(Emitter& e, Format format, Value x, Value statistics,
                Value y) const {
    const Value dy = e.Read(0, format);
    const std::string name = chain_.name() + " backward";
    Value dv = dy;
    if (masks_by_output_)
      dv = chain_.sum ? e.Temporary(dy->dims, format) : e.Write(0, format);
    for (size_t i = needs_input_; i < e.outputs.size(); ++i)
      e.outputs[i].value = dv;
    if (!needs_input_) {
      if (!masks_by_output_) return;
      e.Emit(name, {y, dy}, {{dv, {dy}}}, [=, &device = e.device] {
        device.MapBackward(y->flat(), chain_.Map(nullptr), false, Address(y),
                           Address(dy), {Address(dv)});
      });
      return;
    }

    const Value dx = e.outputs[0].wanted ? e.Write(0, format) : nullptr;
    std::vector<Instruction::Output> writes{{dx, {dy, x}}};
    if (masks_by_output_) {
      writes = {{dv, {dy}}, {dx, {x}}};
    } else if (!rectifies_) {
      // A costly slope is worked out once, and waits in dx for the second pass.
      dv = dx ? dx : e.Temporary(dy->dims, format);
      writes = {{dv, {dy}}};
    }
    if (!masks_by_output_) y = nullptr;
    e.Emit(name, {x, statistics, y, dy}, writes, [=, &device = e.device] {
       device.MapBackward(
           LayoutOf(x), chain_.Map(Address<float>(statistics)),
           dx && batch_statistics(), Address(x), Address(dy),
           {Address(dx), WeightGradient(chain_.scale, 0),
            WeightGradient(chain_.scale, 1), WeightGradient(chain_.prelu, 0),
            Address(y), dv == dy ? nullptr : Address(dv)});
     }).has_effects = chain_.scale || chain_.prelu;
  }

  const Chain chain_;
  const bool by_channel_, rectifies_, masks_by_output_, needs_input_;
};

}  // namespace

std::unique_ptr<Op> MakeChain(const Chain& chain) {
  return std::make_unique<ChainOp>(chain);
}

}  // namespace caffe::engine
