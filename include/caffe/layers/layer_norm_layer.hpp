#ifndef CAFFE_LAYERS_LAYER_NORM_LAYER_HPP_
#define CAFFE_LAYERS_LAYER_NORM_LAYER_HPP_

#include <vector>

#include "caffe/layer.hpp"
#include "caffe/layers/rows.hpp"
#include "kernels/pixel_kernels.hpp"

namespace caffe {

/**
 * @brief Normalizes the channels (axis 1) of each position, as ConvNeXt does.
 *
 *     y = scale (x - mean) / sqrt(variance + eps) + bias
 *
 * Blobs: the scale, which starts at 1, and the bias, each with one value for
 * each channel.
 */
template <typename Dtype>
class LayerNormLayer : public Layer<Dtype> {
 public:
  using Layer<Dtype>::Layer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "LayerNorm"; }
  int ExactNumBottomBlobs() const override { return 1; }
  int ExactNumTopBlobs() const override { return 1; }

  /// The forward pass, or with `dy` the backward one, on arrays in any layout
  /// and type. The engine calls this too.
  template <typename T>
  void Run(kernels::Pixels shape, const T* x, const T* dy, T* out) {
    const int rows = shape.rows(), channels = shape.channels;
    Dtype* parts =
        dy ? parts_.Resize(2L * rows * channels).mutable_data() : nullptr;
    rows::Run(rows, shape.width(),
              kernels::LayerNormRows<T>{
                  shape, this->layer_param_.layer_norm_param().eps(),
                  rows::Data(this->blobs_[0].get()),
                  rows::Data(this->blobs_[1].get()), x, dy, out, parts});
    for (long k = 0; dy && k < 2; ++k) {
      if (!this->param_propagate_down(k)) continue;
      rows::Run(1, channels,
                kernels::SumParts<Dtype>{
                    rows, channels, true, parts + k * rows * channels,
                    rows::MutableDiff(this->blobs_[k].get())});
    }
  }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;

 private:
  kernels::Pixels shape_{};
  rows::Array<Dtype> parts_;
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_LAYER_NORM_LAYER_HPP_
