#ifndef CAFFE_LAYERS_SMOOTHED_SOFTMAX_LOSS_LAYER_HPP_
#define CAFFE_LAYERS_SMOOTHED_SOFTMAX_LOSS_LAYER_HPP_

#include <vector>

#include "caffe/layers/rows.hpp"
#include "caffe/layers/softmax_loss_layer.hpp"

namespace caffe {

/**
 * @brief SoftmaxWithLoss with a label_smoothing of e, for which a row's target
 *        is (1 - e) on its class and e spread evenly over all classes.
 *
 * That is the plain loss plus e (z[y] - mean z), for scores z and label y.
 */
template <typename Dtype>
class SmoothedSoftmaxLossLayer : public SoftmaxWithLossLayer<Dtype> {
 public:
  using SoftmaxWithLossLayer<Dtype>::SoftmaxWithLossLayer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;
  void Forward_gpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override {
    Forward_cpu(bottom, top);
  }
  void Backward_gpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override {
    Backward_cpu(top, propagate_down, bottom);
  }

 private:
  using Plain = SoftmaxWithLossLayer<Dtype>;

  kernels::LabelSet labels_{};
  rows::Array<Dtype> leads_;
  Dtype weight_ = 0;  // e, divided by the loss's normalizer.
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_SMOOTHED_SOFTMAX_LOSS_LAYER_HPP_
