#ifndef CAFFE_LAYERS_SAMPLED_ROWS_HPP_
#define CAFFE_LAYERS_SAMPLED_ROWS_HPP_

#include <string>
#include <vector>

#include "caffe/layer.hpp"
#include "caffe/layers/rows.hpp"
#include "kernels/class_index.hpp"
#include "kernels/classifier_kernels.hpp"

namespace caffe {

/**
 * @brief Trains a layer's blobs, which have a row for each class, as the solver
 *        would, but only in the rows that a step has gradients for.
 *
 * The other rows stand still, with their history: no momentum carries them on,
 * and they do not decay. In a net with no solver nothing moves.
 */
template <typename Dtype>
class SampledRows : public LayerState {
 public:
  explicit SampledRows(Layer<Dtype>* layer) : layer_(*layer) {}

  /// Call it once the layer has its blobs.
  void SetUp();
  /// The solver's history for the blobs: one or two tables like each.
  const vector<shared_ptr<Blob<Dtype>>>& history() const { return history_; }

  /// Stages a pass: for each blob, a gradient with a row for each of these
  /// classes, which are distinct. The arrays are left as scratch.
  void Add(const vector<int>& classes, vector<rows::Array<Dtype>>* gradients);

  void Clear() override;
  double SquaredGradient() override;
  void Check() override;
  void Commit() override;
  string Export() override;
  void Merge(const vector<string>& stages) override;

 private:
  int dim(int blob) const { return layer_.blobs()[blob]->count(1); }

  Layer<Dtype>& layer_;
  kernels::Method method_ = kernels::Method::kSgd;
  vector<shared_ptr<Blob<Dtype>>> history_;

  kernels::ClassIndex classes_;
  vector<rows::Array<Dtype>> sums_;
  int merged_ranks_ = 0;

  rows::Array<int> indices_;
  rows::Array<Dtype> squares_;
  vector<rows::Array<Dtype>> received_;
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_SAMPLED_ROWS_HPP_
