#include "caffe/engines/steps.hpp"

#include <typeinfo>
#include <vector>

#include "caffe/engines/blobs.hpp"
#include "caffe/engines/factory.hpp"
#include "caffe/engines/layers.hpp"

namespace caffe::engines {
namespace {

/// Layer i, if it is of this kind and adds no loss of its own.
template <typename Kind>
Kind* LayerAt(Net<float>& net, int i) {
  auto* layer = dynamic_cast<Kind*>(net.layers()[i].get());
  return layer && !layer->loss(0) ? layer : nullptr;
}

bool InPlaceOn(const Net<float>& net, int i, const Blobs& blob) {
  return net.bottom_vecs()[i] == blob && net.top_vecs()[i] == blob;
}

struct Chain {
  BatchNorm* norm = nullptr;
  BatchNorm::Tail tail;
  int length = 0;
};

Chain ChainAt(Net<float>& net, int first, int last) {
  BatchNorm* norm = first < last ? LayerAt<BatchNorm>(net, first) : nullptr;
  if (!norm) return {};
  const Blobs& top = net.top_vecs()[first];
  Scale* scale = LayerAt<Scale>(net, first + 1);
  if (!scale || !InPlaceOn(net, first + 1, top) || !scale->by_channel()) {
    return {};
  }
  ReLU* relu = first + 1 < last ? LayerAt<ReLU>(net, first + 2) : nullptr;
  // In place, Caffe takes the side of the bend from the output's sign.
  if (relu && InPlaceOn(net, first + 2, top) && relu->slope() >= 0) {
    return {norm, {scale, relu->slope()}, 3};
  }
  return {norm, {scale, 1}, 2};
}

}  // namespace

int ForwardFused(Net<float>& net, int first, int last) {
  const Chain chain = ChainAt(net, first, last);
  if (!chain.length) return 0;
  for (int i = first; i < first + chain.length; ++i) {
    const ErrorScope scope(net.layers()[i]->layer_param());
    net.layers()[i]->Reshape(net.bottom_vecs()[i], net.top_vecs()[i]);
  }
  const auto& need_backward = net.layer_need_backward();
  chain.norm->ForwardWith(
      chain.tail, need_backward[first] || need_backward[first + 1],
      *net.bottom_vecs()[first][0], *net.top_vecs()[first][0]);
  return chain.length;
}

int BackwardFused(Net<float>& net, int first, int last) {
  for (const int length : {3, 2}) {
    const int start = last - length + 1;
    if (start < first) continue;
    const Chain chain = ChainAt(net, start, last);
    // Out of place, the layers would leave a gradient in the top as well.
    if (chain.length != length || !chain.norm->ran_with(*chain.tail.scale) ||
        !InPlaceOn(net, start, net.top_vecs()[start]) ||
        !net.layer_need_backward()[start] ||
        !net.bottom_need_backward()[start][0]) {
      continue;
    }
    Blob<float>& blob = *net.top_vecs()[start][0];
    chain.norm->BackwardWith(chain.tail, blob, blob);
    return length;
  }
  return 0;
}

bool UpdateFused(SGDSolver<float>& solver, float rate) {
  const SolverParameter& param = solver.param();
  if (typeid(solver) != typeid(SGDSolver<float>) ||
      param.regularization_type() != "L2" || !Enabled()) {
    return false;
  }
  Net<float>& net = *solver.net();
  std::vector<SgdUpdate> updates;
  for (size_t i = 0; i < net.learnable_params().size(); ++i) {
    Blob<float>& blob = *net.learnable_params()[i];
    updates.push_back({MutableData(blob), MutableDiff(blob),
                       MutableData(*solver.history()[i]), blob.count(),
                       param.momentum(), rate * net.params_lr()[i],
                       1.f / param.iter_size(),
                       param.weight_decay() * net.params_weight_decay()[i]});
  }
  CurrentDevice().Update(updates);
  return true;
}

}  // namespace caffe::engines
