#ifndef CAFFE_LAYERS_PAIR_LOSS_LAYER_HPP_
#define CAFFE_LAYERS_PAIR_LOSS_LAYER_HPP_

#include <vector>

#include "caffe/layers/loss_layer.hpp"
#include "caffe/layers/rows.hpp"
#include "kernels/pair_kernels.hpp"

namespace caffe {

/**
 * @brief A loss on the Euclidean distances d between the rows of a batch. A
 *        pair is positive if its labels are equal, and otherwise negative.
 *
 *     TRIPLET      the mean, over the rows that have pairs of both kinds, of
 *                  max(0, farthest positive d - nearest negative d + margin)
 *     CONTRASTIVE  the mean d of the positive pairs, plus the mean of
 *                  margin - d over the negative pairs with d < margin
 *
 * A mean of nothing is 0, and a pair at distance 0 has no gradient. Within a
 * step the batch is that of all ranks.
 *
 * Bottoms: N features, and N labels. Top: the loss.
 */
template <typename Dtype>
class PairLossLayer : public LossLayer<Dtype> {
 public:
  using LossLayer<Dtype>::LossLayer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "PairLoss"; }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;

 private:
  const Dtype* features(const Blob<Dtype>* own) {
    return ranks_ > 1 ? all_features_.data() : rows::Data(own);
  }

  bool triplet_ = true;
  Dtype margin_ = 0;
  /// What divides the two sums of the last Forward, and the shape that it saw.
  double pulls_ = 1, pushes_ = 1;
  vector<int> shape_;
  int ranks_ = 1, first_row_ = 0;

  rows::Array<int> classes_;
  rows::Array<Dtype> all_features_, matrix_, slopes_;
  rows::Array<kernels::PairTerms<Dtype>> terms_;
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_PAIR_LOSS_LAYER_HPP_
