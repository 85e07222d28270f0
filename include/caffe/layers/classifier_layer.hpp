#ifndef CAFFE_LAYERS_CLASSIFIER_LAYER_HPP_
#define CAFFE_LAYERS_CLASSIFIER_LAYER_HPP_

#include <vector>

#include "caffe/layer.hpp"
#include "caffe/layers/rows.hpp"
#include "caffe/layers/sampled_rows.hpp"
#include "kernels/class_index.hpp"
#include "kernels/classifier_kernels.hpp"

namespace caffe {

/**
 * @brief Scores features against a row for each class, as InnerProduct does and
 *        with its blobs: weights (C, D) and perhaps a bias (C).
 *
 *     z_ij = x_i . w_j + b_j,   with w_j / |w_j| for w_j under unit_rows
 *
 * Bottoms: M features, and optionally M labels.
 * Tops: the scores and, given labels, optionally the column of each row's class
 * and the class of each column. Under `summary`: the softmax loss, and
 * optionally the accuracy.
 *
 * There is a column for each class, unless the layer samples: in the TRAIN
 * phase with sampled_classes N. The columns are then the classes of the batch,
 * over all ranks, and others drawn by (seed, iteration), up to N in all, and
 * the layer updates their rows itself (see SampledRows).
 */
template <typename Dtype>
class ClassifierLayer : public Layer<Dtype> {
 public:
  using Layer<Dtype>::Layer;
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "Classifier"; }
  int MinBottomBlobs() const override { return 1; }
  int MaxBottomBlobs() const override { return 2; }
  int MinTopBlobs() const override { return 1; }
  int MaxTopBlobs() const override { return param().summary() ? 2 : 3; }
  bool AllowForceBackward(int bottom) const override { return bottom == 0; }
  bool TopHoldsLabels(int top) const override { return top > 0; }
  LayerState* state() override { return sampling() ? &stage_ : nullptr; }
  vector<shared_ptr<Blob<Dtype>>> history() override {
    return stage_.history();
  }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;

 private:
  const ClassifierParameter& param() const {
    return this->layer_param_.classifier_param();
  }
  int classes() const { return param().num_output(); }
  bool sampling() const {
    return this->phase_ == TRAIN && param().sampled_classes() > 0;
  }
  vector<int> BlobShape(int blob) const;
  void CheckWiring(int bottoms, int tops) const;
  void ReshapeTops(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top);

  /// Chooses the columns, given every rank's classes.
  void Sample(const vector<int>& batch_classes);
  /// Writes the scores of `count` classes: the sample, or those from `first`.
  void Score(const Blob<Dtype>* features, int first, int count, Dtype* scores);
  void WriteColumns(const Blob<Dtype>& labels, kernels::LabelSet set,
                    const vector<Blob<Dtype>*>& top);
  void Summarize(const vector<Blob<Dtype>*>& bottom, kernels::LabelSet set,
                 const vector<Blob<Dtype>*>& top);
  /// The rows of a blob that Score reads.
  const Dtype* Rows(int blob, int first = 0);

  int dim_ = 0, columns_ = 0;
  vector<int> forward_shape_;
  kernels::ClassIndex sample_;
  SampledRows<Dtype> stage_{this};

  rows::Array<int> sample_classes_;
  /// For each blob, a row for each column.
  vector<rows::Array<Dtype>> picked_, gradients_;
  rows::Array<Dtype> inverse_norms_, scratch_, ones_;
  rows::Array<kernels::Standing<Dtype>> standings_;
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_CLASSIFIER_LAYER_HPP_
