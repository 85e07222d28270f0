// LayerNorm and the gate of squeeze-and-excite. Their row kernels serve both
// devices, and run outside the device's queue, which is submitted first.

#include "caffe/engine/op.hpp"
#include "caffe/layers/layer_norm_layer.hpp"

namespace caffe::engine {
namespace {

kernels::Pixels PixelsOf(const Value& x) {
  return {x->dims.images, x->dims.pixels, x->dims.channels};
}

class LayerNormOp : public Op {
 public:
  explicit LayerNormOp(Layer<float>& layer)
      : layer_(dynamic_cast<LayerNormLayer<float>&>(layer)) {}

  Gradient Forward(Emitter& e) override {
    const Format format = e.ChannelsLast();
    const Value x = e.Save(e.Read(0, format));
    Run(e, x, nullptr, e.Write(0, format));
    return [=](Emitter& e) {
      const Value dy = e.Read(0, format);
      Run(e, x, dy, e.Write(0, format));
    };
  }

 private:
  void Run(Emitter& e, Value x, Value dy, Value out) {
    e.Emit(dy ? "LayerNorm backward" : "LayerNorm", {x, dy}, {{out, {dy, x}}},
           [=, &device = e.device] {
             device.Submit();
             WithType(x->format.type, [&](auto type) {
               using T = decltype(type);
               layer_.Run<T>(PixelsOf(x), Address<T>(x), Address<T>(dy),
                             Address<T>(out));
             });
           })
        .has_effects = bool(dy);
  }

  LayerNormLayer<float>& layer_;
};

class GateOp : public Op {
 public:
  bool Covers(const std::vector<Dims>& bottoms) override {
    return bottoms[1] == Dims{bottoms[0].images, bottoms[0].channels, 1};
  }

  Gradient Forward(Emitter& e) override {
    const Format format{true, e.inputs[0]->format.type};
    const Value x = e.Save(e.Read(0, format)), gates = e.Save(e.Read(1, {}));
    Run(e, gates, x, nullptr, e.Write(0, format), nullptr);
    return [=](Emitter& e) {
      const Value dy = e.Read(0, format);
      const kernels::Pixels shape = PixelsOf(x);
      const Value parts = e.Temporary({shape.rows(), shape.channels, 1}, {});
      Run(e, gates, dy, x, e.Write(0, format), parts);
      const Value sums = e.Write(1, {});
      e.Emit("sum over pixels", {parts}, {{sums}}, [=] {
        rows::Run(shape.images, shape.blocks() * shape.channels,
                  kernels::SumParts<float>{shape.blocks(), shape.channels,
                                           false, Address<float>(parts),
                                           Address<float>(sums)});
      });
    };
  }

 private:
  static void Run(Emitter& e, Value gates, Value in, Value x, Value out,
                  Value parts) {
    e.Emit(x ? "gate backward" : "gate", {in, gates, x},
           {{out, {in, x}}, {parts}}, [=, &device = e.device] {
             device.Submit();
             const kernels::Pixels shape = PixelsOf(in);
             WithType(in->format.type, [&](auto type) {
               using T = decltype(type);
               rows::Run(shape.rows(), shape.width(),
                         kernels::GateRows<T>{shape, Address<float>(gates),
                                              Address<T>(in), Address<T>(x),
                                              Address<T>(out),
                                              Address<float>(parts)});
             });
           });
  }
};

}  // namespace

std::unique_ptr<Op> MakeLayerNorm(Layer<float>& layer) {
  return std::make_unique<LayerNormOp>(layer);
}

std::unique_ptr<Op> MakeGate() { return std::make_unique<GateOp>(); }

}  // namespace caffe::engine
