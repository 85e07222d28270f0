// Faster forms of Caffe's stock layers, in single precision.
//
// Each derives from the layer it stands in for, which keeps the parameters, the
// blobs and the shape checks, and takes any case that the engine leaves.

#ifndef CAFFE_ENGINES_LAYERS_HPP_
#define CAFFE_ENGINES_LAYERS_HPP_

#include <memory>
#include <vector>

#include "caffe/engines/channel_tiles.hpp"
#include "caffe/engines/convolver.hpp"
#include "caffe/layers/batch_norm_layer.hpp"
#include "caffe/layers/conv_layer.hpp"
#include "caffe/layers/eltwise_layer.hpp"
#include "caffe/layers/pooling_layer.hpp"
#include "caffe/layers/prelu_layer.hpp"
#include "caffe/layers/relu_layer.hpp"
#include "caffe/layers/scale_layer.hpp"
#include "caffe/layers/split_layer.hpp"

namespace caffe::engines {

using Blobs = std::vector<Blob<float>*>;
using Flags = std::vector<bool>;

/// A blob seen as (axis 0, axis 1, the rest).
inline ChannelLayout ChannelsOf(const Blob<float>& blob) {
  return {blob.shape(0), blob.shape(1), blob.count(2)};
}

/// Covers two spatial axes.
class Convolution : public ConvolutionLayer<float> {
 public:
  using ConvolutionLayer::ConvolutionLayer;
  void Reshape(const Blobs& bottom, const Blobs& top) override;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;

 private:
  Convolver& cpu();

  bool covered_ = false;
  ConvShape shape_{};
  std::unique_ptr<Convolver> cpu_;
};

class ReLU : public ReLULayer<float> {
 public:
  using ReLULayer::ReLULayer;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;
};

class PReLU : public PReLULayer<float> {
 public:
  using PReLULayer::PReLULayer;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;

 private:
  ChannelLayout layout(const Blob<float>& bottom) const;
};

/// Covers MAX and AVE with one top.
class Pooling : public PoolingLayer<float> {
 public:
  using PoolingLayer::PoolingLayer;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;
};

class BatchNorm : public BatchNormLayer<float> {
 public:
  using BatchNormLayer::BatchNormLayer;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;
};

/// Covers a learned scale, not one that comes as a second bottom.
class Scale : public ScaleLayer<float> {
 public:
  using ScaleLayer::ScaleLayer;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;

 private:
  ChannelLayout layout() const { return {outer_dim_, scale_dim_, inner_dim_}; }
};

/// Covers SUM.
class Eltwise : public EltwiseLayer<float> {
 public:
  using EltwiseLayer::EltwiseLayer;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;
};

class Split : public SplitLayer<float> {
 public:
  using SplitLayer::SplitLayer;

 protected:
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;
};

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_LAYERS_HPP_
