#include "caffe/engine/op.hpp"

namespace caffe::engine {

PoolingShape Pooling::shape(int images, Type type) const {
  const bool maximum =
      layer_param_.pooling_param().pool() == PoolingParameter::MAX;
  return {maximum ? PoolingShape::kMaximum : PoolingShape::kAverage,
          images,
          channels_,
          {height_, pooled_height_, kernel_h_, stride_h_, pad_h_},
          {width_, pooled_width_, kernel_w_, stride_w_, pad_w_},
          type};
}

namespace {

class PoolingOp : public Op {
 public:
  explicit PoolingOp(const Pooling& layer) : layer_(layer) {}

  bool Covers(const std::vector<Dims>&) override {
    const PoolingShape s = layer_.shape(1, Type::kFloat);
    return s.kind == s.kAverage ||
           int64_t{s.rows.kernel} * s.columns.kernel < kNoArgmax;
  }

  Gradient Forward(Emitter& e) override {
    const Format format = e.ChannelsLast();
    const Value x = e.Read(0, format), y = e.Write(0, format);
    const PoolingShape shape = layer_.shape(x->dims.images, format.type);
    static_assert(sizeof(Argmax) == SizeOf(Type::kBfloat));
    const Value argmax =
        e.trains && shape.kind == shape.kMaximum
            ? e.Save(e.Temporary(y->dims, {true, Type::kBfloat}))
            : nullptr;
    Device& device = e.device;
    e.Emit("Pooling", {x}, {{y}, {argmax}}, [=, &device] {
      device.PoolingForward(shape, Address(x), Address(y),
                            Address<Argmax>(argmax));
    });
    return [=, &device](Emitter& e) {
      const Value dy = e.Read(0, format), dx = e.Write(0, format);
      e.Emit("Pooling backward", {dy, argmax}, {{dx}}, [=, &device] {
        device.PoolingBackward(shape, Address(dy), Address<Argmax>(argmax),
                               Address(dx));
      });
    };
  }

 private:
  const Pooling& layer_;
};

}  // namespace

std::unique_ptr<Op> MakePooling(const Pooling& layer) {
  return std::make_unique<PoolingOp>(layer);
}

}  // namespace caffe::engine
