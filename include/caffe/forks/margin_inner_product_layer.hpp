#ifndef CAFFE_FORKS_MARGIN_INNER_PRODUCT_LAYER_HPP_
#define CAFFE_FORKS_MARGIN_INNER_PRODUCT_LAYER_HPP_

#include <vector>

#include "caffe/forks/class_table.hpp"
#include "caffe/forks/constrained_layers.hpp"

namespace caffe {

/**
 * @brief SphereFace's classifier, which multiplies the target's angle by m.
 *
 * Each row W_j gets length 1. The scores are x . W_j, but for the target's:
 *
 *     |x| (psi + lambda cos(theta)) / (1 + lambda)
 *     psi = (-1)^k cos(m theta) - 2 k,   k = floor(m theta / pi)
 *
 * Neither gradient is the true one. The weights get a plain InnerProduct's. In
 * the feature's, the gradient a W_y + b x of |x| psi is divided by
 * sqrt(a^2 + b^2).
 *
 * Bottoms: the features and their labels. Blob: the weights, (C, D).
 * Tops: the scores and, optionally, lambda.
 */
template <typename Dtype>
class MarginInnerProductLayer : public WrappingLayer<Dtype> {
 public:
  using WrappingLayer<Dtype>::WrappingLayer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "MarginInnerProduct"; }
  int ExactNumBottomBlobs() const override { return 2; }
  int MinTopBlobs() const override { return 1; }
  int MaxTopBlobs() const override { return 2; }
  bool AllowForceBackward(int bottom) const override { return bottom == 0; }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;
  LayerParameter InnerParameter() const override;
  void Constrain(const vector<Blob<Dtype>*>&) override {
    this->NormalizeWeights(0, 0);
  }

 private:
  const MarginInnerProductParameter& param() const {
    return this->layer_param_.margin_inner_product_param();
  }
  /// That of this iteration.
  double Lambda() const;

  vector<int> seen_;
  kernels::LabelSet labels_{};
  rows::Array<kernels::SphereShares<Dtype>> shares_;
};

}  // namespace caffe

#endif  // CAFFE_FORKS_MARGIN_INNER_PRODUCT_LAYER_HPP_
