// The layers that the factory makes in place of Caffe's, in single precision.
// Each derives from the layer it stands in for, which keeps the parameters, the
// blobs and the shape checks, and takes any case that the engines leave.

#ifndef CAFFE_ENGINE_LAYERS_HPP_
#define CAFFE_ENGINE_LAYERS_HPP_

#include <optional>
#include <vector>

#include "caffe/engine/device.hpp"
#include "caffe/layers/conv_layer.hpp"
#include "caffe/layers/inner_product_layer.hpp"
#include "caffe/layers/pooling_layer.hpp"
#include "caffe/layers/relu_layer.hpp"
#include "caffe/layers/softmax_layer.hpp"

namespace caffe::engine {

using Blobs = std::vector<Blob<float>*>;
using Flags = std::vector<bool>;

// The plan runs these three. They tell it their shapes, after Reshape, and that
// their `engine` field allows it.

class Convolution : public ConvolutionLayer<float> {
 public:
  using ConvolutionLayer::ConvolutionLayer;
  /// Nothing unless there are two spatial axes, after the channels on axis 1.
  std::optional<ConvShape> shape();
};

class Pooling : public PoolingLayer<float> {
 public:
  using PoolingLayer::PoolingLayer;
  PoolingShape shape(int images, Type type) const;
};

class ReLU : public ReLULayer<float> {
 public:
  using ReLULayer::ReLULayer;
};

// These two work on Caffe's own layout, so they need no plan.

/// Covers weights that are not transposed.
class InnerProduct : public InnerProductLayer<float> {
 public:
  using InnerProductLayer::InnerProductLayer;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;
};

/// Covers the forward pass along the last axis, also inside SoftmaxWithLoss.
class Softmax : public SoftmaxLayer<float> {
 public:
  using SoftmaxLayer::SoftmaxLayer;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
};

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_LAYERS_HPP_
