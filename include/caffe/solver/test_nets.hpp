#ifndef CAFFE_SOLVER_TEST_NETS_HPP_
#define CAFFE_SOLVER_TEST_NETS_HPP_

#include "caffe/net.hpp"

// What a test net takes from the net that is trained.
namespace caffe {

/// Before set-up, gives a layer the blobs of its twin with a state, so that it
/// never allocates or fills a table of its own.
template <typename Dtype>
void BorrowState(const Net<Dtype>& trained, Layer<Dtype>* layer) {
  const LayerParameter& param = layer->layer_param();
  if (!trained.has_layer(param.name())) return;
  const auto twin = trained.layer_by_name(param.name());
  if (twin->state() && twin->layer_param().type() == param.type()) {
    layer->blobs() = twin->blobs();
  }
}

/// Whether the net has weights that `trained` cannot share with it.
template <typename Dtype>
bool HasOwnWeights(const Net<Dtype>& net, const Net<Dtype>& trained) {
  for (const auto& layer : net.layers()) {
    const string& name = layer->layer_param().name();
    if (!layer->blobs().empty() && !trained.has_layer(name)) return true;
  }
  return false;
}

}  // namespace caffe

#endif  // CAFFE_SOLVER_TEST_NETS_HPP_
