#ifndef CAFFE_LAYERS_DROPOUT_MASK_HPP_
#define CAFFE_LAYERS_DROPOUT_MASK_HPP_

#include "caffe/blob.hpp"
#include "caffe/step.hpp"

namespace caffe {

/// Fills a Dropout layer's mask for this step, the same on either device. The
/// passes and ranks of an iteration get the rows of one large batch's mask.
void DrawDropoutMask(const LayerParameter& layer, const Step& step,
                     Blob<unsigned>* mask);

}  // namespace caffe

#endif  // CAFFE_LAYERS_DROPOUT_MASK_HPP_
