// Convolution by oneDNN's primitives.
//
// They want layouts of their own, so each array is reordered on its way in or
// out. The batch goes through in chunks, which keeps those copies in the cache.

#include <omp.h>

#include <algorithm>
#include <optional>

#include "caffe/engines/convolver.hpp"
#include "caffe/engines/memory.hpp"
#include "caffe/engines/onednn.hpp"
#include "caffe/engines/parallel.hpp"

namespace caffe::engines {
namespace {

using ForwardPass = dnnl::convolution_forward;
using DataPass = dnnl::convolution_backward_data;
using WeightsPass = dnnl::convolution_backward_weights;

/// An array that a pass reads or writes in its own layout.
class Operand {
 public:
  enum Use { kRead, kWrite, kAdd };

  Operand(const memory::desc& caffe, const memory::desc& own, Use use)
      : caffe_(caffe), own_(own) {
    if (caffe == own && use != kAdd) return;
    reorder_ = dnnl::reorder(dnnl::reorder::primitive_desc(
        Cpu(), use == kRead ? caffe : own, Cpu(), use == kRead ? own : caffe,
        Attributes(use == kAdd)));
  }

  size_t scratch_size() const { return reorder_ ? own_.get_size() : 0; }
  bool SameLayout(const Operand& other) const { return own_ == other.own_; }

  /// Where the pass finds or leaves the values of `data`.
  memory At(const float* data, float* scratch) const {
    return View(own_, reorder_ ? scratch : data);
  }

  memory Load(const float* data, float* scratch) const {
    if (reorder_) Reorder(View(caffe_, data), View(own_, scratch));
    return At(data, scratch);
  }

  void Store(float* data, float* scratch) const {
    if (reorder_) Reorder(View(own_, scratch), View(caffe_, data));
  }

 private:
  void Reorder(const memory& from, const memory& to) const {
    Run(reorder_, {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  }

  memory::desc caffe_, own_;
  dnnl::reorder reorder_;
};

/// A pass with its three operands.
struct Plan {
  dnnl::primitive primitive;
  memory::desc scratchpad;
  Operand x, w, y;
};

/// Convolves `chunks` runs of `shape.images` images each.
class Chunks {
 public:
  Chunks(const ConvShape& shape, int first_image, int chunks)
      : shape_(shape), first_image_(first_image), chunks_(chunks) {
    const ConvShape& s = shape;
    x_dims_ = {s.images, s.in_channels, s.in[0], s.in[1]};
    y_dims_ = {s.images, s.out_channels, s.out[0], s.out[1]};
    w_dims_ = {s.out_channels / s.groups, s.in_channels / s.groups, s.kernel[0],
               s.kernel[1]};
    if (s.groups > 1) w_dims_.insert(w_dims_.begin(), s.groups);
    stride_ = {s.stride[0], s.stride[1]};
    gaps_ = {s.dilation[0] - 1, s.dilation[1] - 1};
    pad_ = {s.pad[0], s.pad[1]};
  }

  void Forward(const float* x, const float* w, const float* bias, float* y) {
    if (!forward_) PlanForward(bias != nullptr);
    const Plan& plan = *forward_;
    const auto scratch =
        HostScratch({plan.x.scratch_size(), plan.w.scratch_size(),
                     plan.y.scratch_size(), plan.scratchpad.get_size()});
    const memory weights = plan.w.Load(w, scratch[1]);
    for (int i = 0; i < chunks_; ++i) {
      Run(plan.primitive,
          {{DNNL_ARG_SRC, plan.x.Load(x + x_offset(i), scratch[0])},
           {DNNL_ARG_WEIGHTS, weights},
           {DNNL_ARG_BIAS, View(BiasDesc(bias != nullptr), bias)},
           {DNNL_ARG_DST, plan.y.At(y + y_offset(i), scratch[2])},
           {DNNL_ARG_SCRATCHPAD, View(plan.scratchpad, scratch[3])}});
      plan.y.Store(y + y_offset(i), scratch[2]);
    }
  }

  void Backward(const float* x, const float* w, const float* dy, float* dx,
                float* dw) {
    if (!data_) PlanBackward();
    const Plan &data = *data_, &weights = *weights_;
    const auto scratch = HostScratch(
        {std::max(data.x.scratch_size(), weights.x.scratch_size()),
         std::max(data.y.scratch_size(), weights.y.scratch_size()),
         std::max(data.scratchpad.get_size(), weights.scratchpad.get_size()),
         data.w.scratch_size(), weights.w.scratch_size()});
    const memory own_w = dx ? data.w.Load(w, scratch[3]) : memory();
    for (int i = 0; i < chunks_; ++i) {
      memory own_dy;
      if (dw) {
        own_dy = weights.y.Load(dy + y_offset(i), scratch[1]);
        Run(weights.primitive,
            {{DNNL_ARG_SRC, weights.x.Load(x + x_offset(i), scratch[0])},
             {DNNL_ARG_DIFF_DST, own_dy},
             {DNNL_ARG_DIFF_WEIGHTS, weights.w.At(dw, scratch[4])},
             {DNNL_ARG_SCRATCHPAD, View(weights.scratchpad, scratch[2])}});
        weights.w.Store(dw, scratch[4]);
      }
      if (dx) {
        if (!dw || !data.y.SameLayout(weights.y)) {
          own_dy = data.y.Load(dy + y_offset(i), scratch[1]);
        }
        Run(data.primitive,
            {{DNNL_ARG_DIFF_DST, own_dy},
             {DNNL_ARG_WEIGHTS, own_w},
             {DNNL_ARG_DIFF_SRC, data.x.At(dx + x_offset(i), scratch[0])},
             {DNNL_ARG_SCRATCHPAD, View(data.scratchpad, scratch[2])}});
        data.x.Store(dx + x_offset(i), scratch[0]);
      }
    }
  }

 private:
  int64_t image(int chunk) const {
    return first_image_ + chunk * shape_.images;
  }
  int64_t x_offset(int chunk) const { return image(chunk) * shape_.in_image(); }
  int64_t y_offset(int chunk) const {
    return image(chunk) * shape_.out_image();
  }

  memory::desc BiasDesc(bool bias) const {
    return bias ? Floats({shape_.out_channels}, Tag::x) : memory::desc();
  }

  Operand X(const memory::desc& own, Operand::Use use) const {
    return {Floats(x_dims_, Tag::nchw), own, use};
  }
  Operand Y(const memory::desc& own, Operand::Use use) const {
    return {Floats(y_dims_, Tag::nchw), own, use};
  }
  Operand W(const memory::desc& own, Operand::Use use) const {
    return {Floats(w_dims_, shape_.groups > 1 ? Tag::goihw : Tag::oihw), own,
            use};
  }

  ForwardPass::primitive_desc DescribeForward(bool bias) const {
    return Describe<ForwardPass>(
        {}, std::tuple(), dnnl::prop_kind::forward_training,
        dnnl::algorithm::convolution_direct, Floats(x_dims_, Tag::any),
        Floats(w_dims_, Tag::any), BiasDesc(bias), Floats(y_dims_, Tag::any),
        stride_, gaps_, pad_, pad_);
  }

  template <typename Pass>
  typename Pass::primitive_desc DescribeBackward() const {
    return Describe<Pass>({}, std::tuple(DescribeForward(false)),
                          dnnl::algorithm::convolution_direct,
                          Floats(x_dims_, Tag::any), Floats(w_dims_, Tag::any),
                          Floats(y_dims_, Tag::any), stride_, gaps_, pad_,
                          pad_);
  }

  void PlanForward(bool bias) {
    const auto pass = DescribeForward(bias);
    forward_ = {ForwardPass(pass), pass.scratchpad_desc(),
                X(pass.src_desc(), Operand::kRead),
                W(pass.weights_desc(), Operand::kRead),
                Y(pass.dst_desc(), Operand::kWrite)};
  }

  void PlanBackward() {
    const auto weights = DescribeBackward<WeightsPass>();
    weights_ = {WeightsPass(weights), weights.scratchpad_desc(),
                X(weights.src_desc(), Operand::kRead),
                W(weights.diff_weights_desc(), Operand::kAdd),
                Y(weights.diff_dst_desc(), Operand::kRead)};
    const auto data = DescribeBackward<DataPass>();
    data_ = {DataPass(data), data.scratchpad_desc(),
             X(data.diff_src_desc(), Operand::kWrite),
             W(data.weights_desc(), Operand::kRead),
             Y(data.diff_dst_desc(), Operand::kRead)};
  }

  ConvShape shape_;
  int first_image_, chunks_;
  memory::dims x_dims_, w_dims_, y_dims_, stride_, gaps_, pad_;
  std::optional<Plan> forward_, data_, weights_;
};

class DirectConvolver : public Convolver {
 public:
  explicit DirectConvolver(const ConvShape& shape) {
    // Each chunk costs a pass over the weights' gradient, so it must outweigh
    // them, and it needs an image for each thread.
    constexpr int64_t kValuesPerThread = 1 << 18;
    const int threads = omp_get_max_threads();
    const int64_t values =
        std::max(kValuesPerThread * threads, 16 * shape.weights());
    const int64_t fit = CeilDiv(values, shape.in_image() + shape.out_image());
    ConvShape chunk = shape;
    chunk.images =
        std::min<int64_t>(shape.images, CeilDiv(fit, threads) * threads);
    parts_.emplace_back(chunk, 0, shape.images / chunk.images);
    chunk.images = shape.images % chunk.images;
    if (chunk.images) {
      parts_.emplace_back(chunk, shape.images - chunk.images, 1);
    }
  }

  void Forward(const float* x, const float* w, const float* bias,
               float* y) override {
    for (Chunks& part : parts_) part.Forward(x, w, bias, y);
  }

  void Backward(const float* x, const float* w, const float* dy, float* dx,
                float* dw) override {
    for (Chunks& part : parts_) part.Backward(x, w, dy, dx, dw);
  }

 private:
  std::vector<Chunks> parts_;
};

}  // namespace

std::unique_ptr<Convolver> MakeDirectConvolver(const ConvShape& shape) {
  return std::make_unique<DirectConvolver>(shape);
}

}  // namespace caffe::engines
