#include "caffe/engines/layers.hpp"
#include "caffe/util/simd.hpp"

namespace caffe::engines {
namespace {

ConvShape::Pair PairOf(const Blob<int>& values) {
  return {values.cpu_data()[0], values.cpu_data()[1]};
}

CAFFE_SIMD_CLONES void SumChannels(const Tile& tile, const float* values,
                                   ChannelSums* sums) {
  Lanes sum{};
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) sum[j] += values[row.start + j];
  }
  tile.Fold(sum, sums);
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
  if (shape.key() == shape_.key()) return;
  shape_ = shape;
  cpu_.reset();
}

Convolver& Convolution::cpu() {
  if (!cpu_) cpu_ = MakeConvolver(shape_);
  return *cpu_;
}

void Convolution::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  if (!covered_) return ConvolutionLayer::Forward_cpu(bottom, top);
  for (size_t i = 0; i < bottom.size(); ++i) {
    cpu().Forward(bottom[i]->cpu_data(), blobs_[0]->cpu_data(),
                  bias_term_ ? blobs_[1]->cpu_data() : nullptr,
                  top[i]->mutable_cpu_data());
  }
}

void Convolution::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                               const Blobs& bottom) {
  if (!covered_) {
    return ConvolutionLayer::Backward_cpu(top, propagate_down, bottom);
  }
  for (size_t i = 0; i < top.size(); ++i) {
    const float* dy = top[i]->cpu_diff();
    if (bias_term_ && param_propagate_down(1)) {
      const ChannelLayout layout{num_, num_output_, out_spatial_dim_};
      ChannelSums sums(layout);
      ForEachTile(layout, SumChannels, dy, &sums);
      sums.AddTo(blobs_[1]->mutable_cpu_diff());
    }
    if (!propagate_down[i] && !param_propagate_down(0)) continue;
    cpu().Backward(
        bottom[i]->cpu_data(), blobs_[0]->cpu_data(), dy,
        propagate_down[i] ? bottom[i]->mutable_cpu_diff() : nullptr,
        param_propagate_down(0) ? blobs_[0]->mutable_cpu_diff() : nullptr);
  }
}

}  // namespace caffe::engines
