#ifndef CAFFE_LAYERS_NORMALIZE_LAYER_HPP_
#define CAFFE_LAYERS_NORMALIZE_LAYER_HPP_

#include <vector>

#include "caffe/layer.hpp"
#include "caffe/layers/rows.hpp"
#include "kernels/normalize_kernels.hpp"

namespace caffe {

/**
 * @brief Gives each feature the length `coeff`.
 *
 *     y = coeff x / r,   r = sqrt(sum x^2 + eps), or sum |x| + eps for "L1"
 *
 * The sum covers the channels of one position, or with per_sample a sample.
 *
 * Tops: y, shaped like x, and optionally r, shaped like x but with 1 for each
 * axis that the sum covers.
 */
template <typename Dtype>
class NormalizeLayer : public Layer<Dtype> {
 public:
  using Layer<Dtype>::Layer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "Normalize"; }
  int ExactNumBottomBlobs() const override { return 1; }
  int MinTopBlobs() const override { return 1; }
  int MaxTopBlobs() const override { return 2; }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;

 private:
  bool l1_ = false;
  Dtype eps_ = 0;
  kernels::Vectors vectors_{};
  rows::Array<Dtype> norms_;
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_NORMALIZE_LAYER_HPP_
