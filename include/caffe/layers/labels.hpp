#ifndef CAFFE_LAYERS_LABELS_HPP_
#define CAFFE_LAYERS_LABELS_HPP_

#include "caffe/blob.hpp"

namespace caffe {

/// Throws for the first label that is neither a class nor the ignored one.
/// Returns how many are classes.
template <typename Dtype>
int CheckLabels(const Blob<Dtype>& labels, int classes, bool has_ignore_label,
                int ignore_label);

/// The same for the rows that an Embed layer looks up.
template <typename Dtype>
void CheckIndices(const Blob<Dtype>& indices, int rows);

}  // namespace caffe

#endif  // CAFFE_LAYERS_LABELS_HPP_
