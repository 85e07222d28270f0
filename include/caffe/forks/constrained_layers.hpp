#ifndef CAFFE_FORKS_CONSTRAINED_LAYERS_HPP_
#define CAFFE_FORKS_CONSTRAINED_LAYERS_HPP_

#include <string>
#include <vector>

#include "caffe/layer.hpp"
#include "caffe/layer_state.hpp"

namespace caffe {

/**
 * @brief A layer that constrains its first blob at the start of each Forward.
 *
 * Training overwrites the blob, as the forks do, and the gradient takes no
 * notice of the constraint. The TEST phase constrains a copy.
 */
template <typename Dtype>
class ConstrainedLayer : public Layer<Dtype>, public OverwritesWeights {
 public:
  using Layer<Dtype>::Layer;

 protected:
  /// The blob for the constrained values of `stored`, and for their gradient.
  Blob<Dtype>* Constrained(Blob<Dtype>* stored);
  Blob<Dtype>* weights() { return Constrained(this->blobs_[0].get()); }
  /// Divides each row W by sqrt(sum W^2 + inside) + outside.
  void NormalizeWeights(Dtype inside, Dtype outside);

 private:
  Blob<Dtype> copy_;
};

/// One that leaves the rest of its work to a layer of Caffe's.
template <typename Dtype>
class WrappingLayer : public ConstrainedLayer<Dtype> {
 public:
  using ConstrainedLayer<Dtype>::ConstrainedLayer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;

  /// Checks the settings, and gives the type and settings of the inner layer.
  virtual LayerParameter InnerParameter() const = 0;
  virtual void Constrain(const vector<Blob<Dtype>*>& bottom) = 0;
  virtual vector<Blob<Dtype>*> InnerBottom(const vector<Blob<Dtype>*>& bottom) {
    return {bottom[0]};
  }
  /// False if it is a bottom that is constrained.
  virtual bool constrains_weights() const { return true; }

 private:
  /// The inner layer, with the blobs that it must use now.
  Layer<Dtype>& inner();

  shared_ptr<Layer<Dtype>> inner_;
};

/// InnerProduct with `normalize`: each row W becomes W / sqrt(sum W^2 + 1e-12).
template <typename Dtype>
class NormalizedInnerProductLayer : public WrappingLayer<Dtype> {
 public:
  using WrappingLayer<Dtype>::WrappingLayer;
  const char* type() const override { return "NormalizedInnerProduct"; }
  int ExactNumBottomBlobs() const override { return 1; }
  int ExactNumTopBlobs() const override { return 1; }

 protected:
  LayerParameter InnerParameter() const override;
  void Constrain(const vector<Blob<Dtype>*>&) override {
    this->NormalizeWeights(1e-12, 0);
  }
};

/// Scale with `min_value` or `max_value`, which clamp the learned scale or the
/// second bottom.
template <typename Dtype>
class ClampedScaleLayer : public WrappingLayer<Dtype> {
 public:
  using WrappingLayer<Dtype>::WrappingLayer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "ClampedScale"; }
  int MinBottomBlobs() const override { return 1; }
  int MaxBottomBlobs() const override { return 2; }
  int ExactNumTopBlobs() const override { return 1; }

 protected:
  LayerParameter InnerParameter() const override;
  void Constrain(const vector<Blob<Dtype>*>& bottom) override;
  vector<Blob<Dtype>*> InnerBottom(const vector<Blob<Dtype>*>& bottom) override;
  bool constrains_weights() const override { return learned_; }

 private:
  bool learned_ = true;
};

}  // namespace caffe

#endif  // CAFFE_FORKS_CONSTRAINED_LAYERS_HPP_
