#include <omp.h>

#include "caffe/engines/blobs.hpp"
#include "caffe/engines/layers.hpp"

namespace caffe::engines {
namespace {

ConvShape::Pair PairOf(const Blob<int>& values) {
  return {values.cpu_data()[0], values.cpu_data()[1]};
}

}  // namespace

void Convolution::Reshape(const Blobs& bottom, const Blobs& top) {
  ConvolutionLayer::Reshape(bottom, top);
  covered_ = num_spatial_axes_ == 2 && !force_nd_im2col_ &&
             bottom[0] != top[0] && bottom[0]->count() > 0 &&
             top[0]->count() > 0;
  if (!covered_) return;
  const ConvShape shape{num_,
                        group_,
                        channels_,
                        num_output_,
                        {input_shape(1), input_shape(2)},
                        {output_shape_[0], output_shape_[1]},
                        PairOf(kernel_shape_),
                        PairOf(stride_),
                        PairOf(pad_),
                        PairOf(dilation_)};
  for (int i = 0; i < 2; ++i) {
    // Caffe's division rounds toward zero, so it gives one output even where
    // the kernel overhangs the padded image. The libraries refuse that.
    covered_ &= shape.dilation[i] * (shape.kernel[i] - 1) <
                shape.in[i] + 2 * shape.pad[i];
  }
  // Caffe reshapes before every forward pass, nearly always to the same shape.
  if (shape.key() == shape_.key() && threads_ == omp_get_max_threads()) return;
  threads_ = omp_get_max_threads();
  shape_ = shape;
  cpu_.reset();
  gpu_.reset();
}

Convolver& Convolution::convolver() {
  std::unique_ptr<Convolver>& own = OnGpu() ? gpu_ : cpu_;
  if (!own) own = CurrentDevice().MakeConvolver(shape_);
  return *own;
}

void Convolution::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  if (!covered_) {
    return OnGpu() ? ConvolutionLayer::Forward_gpu(bottom, top)
                   : ConvolutionLayer::Forward_cpu(bottom, top);
  }
  for (size_t i = 0; i < bottom.size(); ++i) {
    convolver().Forward(Data(*bottom[i]), Data(*blobs_[0]),
                        bias_term_ ? Data(*blobs_[1]) : nullptr,
                        MutableData(*top[i]));
  }
}

void Convolution::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                               const Blobs& bottom) {
  if (!covered_) {
    return OnGpu()
               ? ConvolutionLayer::Backward_gpu(top, propagate_down, bottom)
               : ConvolutionLayer::Backward_cpu(top, propagate_down, bottom);
  }
  for (size_t i = 0; i < top.size(); ++i) {
    const float* dy = Diff(*top[i]);
    if (bias_term_ && param_propagate_down(1)) {
      ChannelDiffs diffs;
      diffs.bias = MutableDiff(*blobs_[1]);
      CurrentDevice().MapBackward({num_, num_output_, out_spatial_dim_}, {},
                                  false, nullptr, dy, diffs);
    }
    if (!propagate_down[i] && !param_propagate_down(0)) continue;
    convolver().Backward(
        Data(*bottom[i]), Data(*blobs_[0]), dy,
        propagate_down[i] ? MutableDiff(*bottom[i]) : nullptr,
        param_propagate_down(0) ? MutableDiff(*blobs_[0]) : nullptr);
  }
}

}  // namespace caffe::engines
