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

  void Forward(Call& call) override {
    const Format format = call.FormatFor(call.inputs[0].dims);
    const Tensor x = call.Take(0, format);
    shape_ = layer_.shape(x.dims.images, format.type);
    const Tensor& y = call.Make(0, format);
    static_assert(sizeof(Argmax) == SizeOf(Type::kBfloat));
    saved = {call.saves && shape_.kind == shape_.kMaximum
                 ? Tensor::New(call.device, y.dims, {true, Type::kBfloat})
                 : Tensor()};
    call.device.PoolingForward(shape_, x.values(), y.values(), argmax());
  }

  void Backward(Call& call) override {
    if (!call.results[0].wanted) return;
    const Format format{true, shape_.type};
    const Tensor dy = call.Take(0, format);
    call.device.PoolingBackward(shape_, dy.values(), argmax(),
                                call.Make(0, format).values());
  }

 private:
  Argmax* argmax() const { return static_cast<Argmax*>(saved[0].values()); }

  const Pooling& layer_;
  PoolingShape shape_{};
};

}  // namespace

std::unique_ptr<Op> MakePooling(const Pooling& layer) {
  return std::make_unique<PoolingOp>(layer);
}

}  // namespace caffe::engine
