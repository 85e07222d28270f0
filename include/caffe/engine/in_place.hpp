#ifndef CAFFE_ENGINE_IN_PLACE_HPP_
#define CAFFE_ENGINE_IN_PLACE_HPP_

#include "caffe/proto/caffe.pb.h"

namespace caffe::engine {

/// Caffe lets any layer overwrite its bottom, and computes wrong values if the
/// layer itself, or the one that wrote the bottom, still needs them. This gives
/// those values a blob of their own, NAME_before_LAYER. The net has its splits.
void SeparateUnsafeInPlace(NetParameter* net);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_IN_PLACE_HPP_
