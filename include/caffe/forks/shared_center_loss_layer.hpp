#ifndef CAFFE_FORKS_SHARED_CENTER_LOSS_LAYER_HPP_
#define CAFFE_FORKS_SHARED_CENTER_LOSS_LAYER_HPP_

#include <vector>

#include "caffe/forks/class_table.hpp"
#include "caffe/forks/constrained_layers.hpp"

namespace caffe {

/**
 * @brief Center loss whose centers lie along a classifier's weights.
 *
 * Each row W_j becomes W_j / (|W_j| + eps), and its center is gamma_j W_j. With
 * M rows, w the loss weight, and p the pull of
 * kernels/center_loss/distance.hpp:
 *
 *     e = p (x - gamma_y W_y),   loss = sum |e|^2 / (2 M),   dx = w e / M
 *     dgamma_j = gamma_j - the mean of x . W_j over the class's rows, if any
 *     dgamma_j = gamma_j - sum p (x . W_y) / (sum p + eps), if gamma_shared
 *
 * The solver moves gamma. W gets no gradient here: share it with a classifier.
 *
 * Bottoms: the features and their labels. Blobs: W, (C, D), and gamma, (C).
 * Tops: the loss and, optionally, the sum of p.
 */
template <typename Dtype>
class SharedCenterLossLayer : public ConstrainedLayer<Dtype> {
 public:
  using ConstrainedLayer<Dtype>::ConstrainedLayer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "SharedCenterLoss"; }
  int ExactNumBottomBlobs() const override { return 2; }
  int MinTopBlobs() const override { return 1; }
  int MaxTopBlobs() const override { return 2; }
  bool AutoTopBlobs() const override { return true; }
  bool AllowForceBackward(int bottom) const override { return bottom == 0; }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;

 private:
  const SharedCenterLossParameter& param() const {
    return this->layer_param_.shared_center_loss_param();
  }
  int classes() const { return param().num_output(); }
  Blob<Dtype>* gamma() { return this->blobs_[1].get(); }

  vector<int> seen_;
  kernels::LabelSet labels_{};
  rows::Array<kernels::SharedPull<Dtype>> pulls_;
};

}  // namespace caffe

#endif  // CAFFE_FORKS_SHARED_CENTER_LOSS_LAYER_HPP_
