#ifndef CAFFE_FORKS_CLASS_TABLE_HPP_
#define CAFFE_FORKS_CLASS_TABLE_HPP_

#include <vector>

#include "caffe/layers/rows.hpp"
#include "kernels/fork_kernels.hpp"

// For a layer whose bottoms are features and labels, and whose first blob has a
// row for each class.
namespace caffe::forks {

/// The number of values in a feature that starts at `axis`. Refuses bottoms
/// without one label for each feature, and a table that no blob could hold.
template <typename Dtype>
int FeatureSize(const vector<Blob<Dtype>*>& bottom, int axis,
                uint32_t classes) {
  const Blob<Dtype>& x = *bottom[0];
  REFUSE_IF(axis < -x.num_axes() || axis >= x.num_axes() || x.count() == 0)
      << "axis is " << axis << ", but the features have shape "
      << x.shape_string() << ". Set axis to where a feature starts.";
  const int dim = x.count(x.CanonicalAxisIndex(axis));
  REFUSE_IF(bottom[1]->count() != x.count() / dim)
      << "There are " << x.count() / dim << " features, but the labels have "
      << "shape " << bottom[1]->shape_string()
      << ". Give one label for each, as the second bottom.";
  const uint32_t most = std::min(rows::kMostClasses, INT_MAX / dim);
  REFUSE_IF(classes < 1 || classes > most)
      << "num_output is " << classes << ". Give the number of classes, from 1 "
      << "to " << most << ".";
  return dim;
}

template <typename Dtype>
kernels::LabelledRows<Dtype> Labelled(const vector<Blob<Dtype>*>& bottom,
                                      kernels::LabelSet labels,
                                      const Blob<Dtype>* table) {
  return {{labels, rows::Data(bottom[1]), 1},
          table->shape(1),
          rows::Data(bottom[0]),
          rows::Data(table)};
}

}  // namespace caffe::forks

#endif  // CAFFE_FORKS_CLASS_TABLE_HPP_
