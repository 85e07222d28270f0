#ifndef CAFFE_LAYERS_MARGIN_LAYER_HPP_
#define CAFFE_LAYERS_MARGIN_LAYER_HPP_

#include <vector>

#include "caffe/layer.hpp"
#include "caffe/layers/rows.hpp"

namespace caffe {

/**
 * @brief Lowers the score of each row's own class, so that training must win by
 *        a margin m. In the TEST phase it changes nothing.
 *
 * With s the scale, the target's score s cos(theta) becomes
 *
 *     COSINE   s (cos(theta) - m)                         CosFace
 *     ANGLE    s cos(theta + m)                           ArcFace
 *              s (cos(theta) - m sin(m)) from theta + m = pi on
 *
 * Bottoms: the scores, (N, C), and N labels.
 * Tops: the scores, perhaps in place, and optionally -m.
 */
template <typename Dtype>
class MarginLayer : public Layer<Dtype> {
 public:
  using Layer<Dtype>::Layer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "Margin"; }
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

 private:
  const MarginParameter& param() const {
    return this->layer_param_.margin_param();
  }
  bool angle() const { return param().type() == MarginParameter::ANGLE; }
  bool active() const { return this->phase_ == TRAIN || param().in_test(); }
  /// The margin of this iteration.
  double Margin() const;

  kernels::LabelSet labels_{};
  rows::Array<Dtype> slopes_;
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_MARGIN_LAYER_HPP_
