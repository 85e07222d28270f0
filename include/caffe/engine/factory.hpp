#ifndef CAFFE_ENGINE_FACTORY_HPP_
#define CAFFE_ENGINE_FACTORY_HPP_

#include "caffe/common.hpp"

namespace caffe {
template <typename Dtype>
class Layer;
class LayerParameter;
}  // namespace caffe

namespace caffe::engine {

/// False when the environment says CAFFE_ENGINE=CAFFE.
bool Enabled();

/// The fast engine for a stock layer, or null where Caffe's own code is to run.
template <typename Dtype>
shared_ptr<Layer<Dtype>> Create(const LayerParameter& param);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_FACTORY_HPP_
