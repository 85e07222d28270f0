// Convolution by oneDNN's primitives, which want the weights in layouts of
// their own.

#include "caffe/engine/cpu/onednn.hpp"

#include <optional>

#include "caffe/engine/convolver.hpp"
#include "caffe/engine/cpu/cpu_device.hpp"
#include "caffe/system/host_memory.hpp"

namespace caffe::engine {
namespace {

using ForwardPass = dnnl::convolution_forward;
using DataPass = dnnl::convolution_backward_data;
using WeightsPass = dnnl::convolution_backward_weights;

/// Copies or adds an array to one of another layout or type.
Primitive Reorder(const memory::desc& from, const memory::desc& to, bool add) {
  return {
      dnnl::reorder::primitive_desc(Cpu(), from, Cpu(), to, Attributes(add)),
      {DNNL_ARG_FROM, DNNL_ARG_TO}};
}

struct Pass {
  Primitive run;
  memory::desc weights;
  Primitive reorder;

  float* Room() const { return HostScratch({weights.get_size()})[0]; }
};

class OneDnnConvolver : public Convolver {
 public:
  explicit OneDnnConvolver(const ConvShape& s)
      : shape_(s),
        x_({s.images, s.in_channels, s.in[0], s.in[1]}, DataType(s.type),
           Tag::nhwc),
        y_({s.images, s.out_channels, s.out[0], s.out[1]}, DataType(s.type),
           Tag::nhwc),
        w_dims_{s.out_channels / s.groups, s.in_channels / s.groups,
                s.kernel[0], s.kernel[1]},
        stride_{s.stride[0], s.stride[1]},
        gaps_{s.dilation[0] - 1, s.dilation[1] - 1},
        pad_{s.pad[0], s.pad[1]} {
    if (s.groups > 1) w_dims_.insert(w_dims_.begin(), s.groups);
    if (s.bias) bias_ = {{s.out_channels}, memory::data_type::f32, Tag::x};
    const auto pass = DescribeForward();
    forward_ = {
        {pass, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST}},
        pass.weights_desc()};
    if (!s.packed)
      forward_->reorder = Reorder(CaffeWeights(), pass.weights_desc(), false);
  }

  void Pack(PackedWeights& weights) override {
    const memory::desc& layout = forward_->weights;
    packed_ = weights.In(layout, layout.get_size(), [&](auto* w, float* room) {
      Reorder(CaffeWeights(), layout, false)({w, room});
    });
  }

  void Forward(const void* x, const float* w, const float* bias,
               void* y) override {
    float* own = shape_.packed ? packed_ : forward_->Room();
    if (!shape_.packed) forward_->reorder({w, own});
    forward_->run({x, own, bias, y});
    if (rectifies()) return;
    ChannelMap map;
    map.activation = shape_.activation;
    MapOnCpu(
        {static_cast<int>(shape_.images * shape_.out_image()), 1, shape_.type},
        map, y, nullptr, y);
  }

  void Backward(const void* x, const float* w, const void* dy, void* dx, bool,
                float* dw) override {
    if (dw) {
      if (!weights_) {
        const auto pass = DescribeBackward<WeightsPass>(Type::kFloat);
        weights_ = {
            {pass, {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS}},
            pass.diff_weights_desc(),
            Reorder(pass.diff_weights_desc(), CaffeWeights(), true)};
      }
      float* own = weights_->Room();
      weights_->run({x, dy, own});
      weights_->reorder({own, dw});
    }
    if (dx) {
      if (!data_) {
        const auto pass = DescribeBackward<DataPass>(shape_.type);
        data_ = {
            {pass, {DNNL_ARG_DIFF_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_SRC}},
            pass.weights_desc(),
            Reorder(CaffeWeights(), pass.weights_desc(), false)};
      }
      float* own = data_->Room();
      data_->reorder({w, own});
      data_->run({dy, own, dx});
    }
  }

  bool can_add() const override { return false; }

 private:
  bool rectifies() const { return shape_.activation.row == kernels::kRelu; }

  memory::desc CaffeWeights() const {
    return {w_dims_, memory::data_type::f32,
            shape_.groups > 1 ? Tag::goihw : Tag::oihw};
  }

  memory::desc AnyWeights(Type type) const {
    return {w_dims_, DataType(type), Tag::any};
  }

  ForwardPass::primitive_desc DescribeForward() const {
    return Describe<ForwardPass>(
        Attributes(shape_.adds, rectifies() ? shape_.activation.a : 1),
        std::tuple(),
        shape_.packed ? dnnl::prop_kind::forward_inference
                      : dnnl::prop_kind::forward_training,
        dnnl::algorithm::convolution_direct, x_, AnyWeights(shape_.type), bias_,
        y_, stride_, gaps_, pad_, pad_);
  }

  template <typename Kind>
  typename Kind::primitive_desc DescribeBackward(Type weights) const {
    return Describe<Kind>(Attributes(), std::tuple(DescribeForward()),
                          dnnl::algorithm::convolution_direct, x_,
                          AnyWeights(weights), y_, stride_, gaps_, pad_, pad_);
  }

  ConvShape shape_;
  memory::desc x_, y_, bias_;
  memory::dims w_dims_, stride_, gaps_, pad_;
  std::optional<Pass> forward_, data_, weights_;
  float* packed_ = nullptr;
};

}  // namespace

std::unique_ptr<Convolver> MakeOneDnnConvolver(const ConvShape& shape) {
  return std::make_unique<OneDnnConvolver>(shape);
}

}  // namespace caffe::engine
