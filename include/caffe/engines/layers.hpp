// Faster forms of Caffe's stock layers, in single precision.
//
// Each derives from the layer it stands in for, which keeps the parameters, the
// blobs and the shape checks, and takes any case that the engine leaves. On a
// GPU that includes all but the layers marked OnBothDevices.

#ifndef CAFFE_ENGINES_LAYERS_HPP_
#define CAFFE_ENGINES_LAYERS_HPP_

#include <memory>
#include <vector>

#include "caffe/engines/device.hpp"
#include "caffe/layers/batch_norm_layer.hpp"
#include "caffe/layers/conv_layer.hpp"
#include "caffe/layers/eltwise_layer.hpp"
#include "caffe/layers/inner_product_layer.hpp"
#include "caffe/layers/pooling_layer.hpp"
#include "caffe/layers/prelu_layer.hpp"
#include "caffe/layers/relu_layer.hpp"
#include "caffe/layers/scale_layer.hpp"
#include "caffe/layers/softmax_layer.hpp"
#include "caffe/layers/split_layer.hpp"

namespace caffe::engines {

using Blobs = std::vector<Blob<float>*>;
using Flags = std::vector<bool>;

/// For a layer whose CPU methods call CurrentDevice(), and so serve both.
template <typename Stock>
class OnBothDevices : public Stock {
 public:
  using Stock::Stock;

 protected:
  void Forward_gpu(const Blobs& bottom, const Blobs& top) override {
    this->Forward_cpu(bottom, top);
  }
  void Backward_gpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override {
    this->Backward_cpu(top, propagate_down, bottom);
  }
};

/// Covers two spatial axes.
class Convolution : public OnBothDevices<ConvolutionLayer<float>> {
 public:
  using OnBothDevices::OnBothDevices;
  void Reshape(const Blobs& bottom, const Blobs& top) override;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;

 private:
  Convolver& convolver();

  bool covered_ = false;
  ConvShape shape_{};  // What the convolvers were planned for,
  int threads_ = 0;    // and for how many threads.
  std::unique_ptr<Convolver> cpu_, gpu_;
};

class ReLU : public ReLULayer<float> {
 public:
  using ReLULayer::ReLULayer;
  float slope() const { return layer_param_.relu_param().negative_slope(); }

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

/// Covers MAX and AVE with one top, on four planes or more.
class Pooling : public PoolingLayer<float> {
 public:
  struct Plan;
  using PoolingLayer::PoolingLayer;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;

 private:
  bool Covers(const Blobs& top) const;
  Plan plan() const;
  bool is_max() const {
    return layer_param_.pooling_param().pool() == PoolingParameter::MAX;
  }

  std::vector<int> winners_;
  int inputs_seen_ = 0;  // The size of the planes that the winners are in.
};

/// Covers a learned scale, not one that comes as a second bottom.
class Scale : public OnBothDevices<ScaleLayer<float>> {
 public:
  using OnBothDevices::OnBothDevices;
  /// Whether it has one factor for each of BatchNorm's channels.
  bool by_channel() const;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;

 private:
  friend class BatchNorm;

  ChannelLayout layout() const { return {outer_dim_, scale_dim_, inner_dim_}; }
  ChannelMap map() const;
  ChannelDiffs diffs();

  /// In place, who holds the last input: this layer or the BatchNorm before it.
  const Blob<float>* input_ = &temp_;
};

class BatchNorm : public OnBothDevices<BatchNormLayer<float>> {
 public:
  /// The in-place Scale and ReLU to run in the same pass, if any.
  struct Tail {
    Scale* scale = nullptr;
    float slope = 1;
  };

  using OnBothDevices::OnBothDevices;
  /// `save` keeps what a backward pass needs, whether as one or layer by layer.
  void ForwardWith(const Tail& tail, bool save, const Blob<float>& bottom,
                   Blob<float>& top);
  void BackwardWith(const Tail& tail, const Blob<float>& top,
                    Blob<float>& bottom);
  /// Whether that layer's last forward pass was ForwardWith.
  bool ran_with(const Scale& scale) const;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override;
  void Backward_cpu(const Blobs& top, const Flags& propagate_down,
                    const Blobs& bottom) override;

 private:
  ChannelMap MapWith(const Tail& tail) const;
};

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
