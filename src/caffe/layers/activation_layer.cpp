#include "caffe/layers/activation_layer.hpp"

#include <set>
#include <string>

#include "caffe/layers/rows.hpp"

namespace caffe {

static string NameOfRow(int row) {
  string name;
  kernels::WithActivation(row, [&](auto f) { name = f.kName; });
  return name;
}

std::optional<kernels::Activation> ActivationOf(const LayerParameter& layer) {
  for (int row = 0; row < kernels::kActivations; ++row) {
    if (layer.type() != NameOfRow(row)) continue;
    kernels::Activation found{row};
    if (layer.type() == "ReLU") found.a = layer.relu_param().negative_slope();
    if (layer.type() == "Swish") found.a = layer.swish_param().beta();
    if (layer.type() == "Clip")
      found = {row, layer.clip_param().min(), layer.clip_param().max()};
    return found;
  }
  return {};
}

template <typename Dtype>
void ActivationLayer<Dtype>::Run(const Blob<Dtype>* x, const Dtype* dy,
                                 Dtype* out) const {
  using Kernel = kernels::Activate<Dtype>;
  rows::Run((x->count() + Kernel::kPiece - 1L) / Kernel::kPiece, Kernel::kPiece,
            Kernel{*ActivationOf(this->layer_param_), x->count(), rows::Data(x),
                   dy, out});
}

template <typename Dtype>
void ActivationLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                         const vector<Blob<Dtype>*>& top) {
  Run(bottom[0], nullptr, rows::MutableData(top[0]));
}

template <typename Dtype>
void ActivationLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                          const vector<bool>& propagate_down,
                                          const vector<Blob<Dtype>*>& bottom) {
  if (propagate_down[0])
    Run(bottom[0], rows::Diff(top[0]), rows::MutableDiff(bottom[0]));
}

INSTANTIATE_CLASS(ActivationLayer);

template <typename Dtype>
static shared_ptr<Layer<Dtype>> MakeActivation(const LayerParameter& param) {
  return shared_ptr<Layer<Dtype>>(new ActivationLayer<Dtype>(param));
}

[[maybe_unused]] static const bool kActivationsRegistered = [] {
  const std::set<string> caffes_own{"ReLU", "Clip", "Sigmoid", "Swish"};
  for (int row = 0; row < kernels::kActivations; ++row) {
    if (caffes_own.count(NameOfRow(row))) continue;
    LayerRegistry<float>::AddCreator(NameOfRow(row), MakeActivation<float>);
    LayerRegistry<double>::AddCreator(NameOfRow(row), MakeActivation<double>);
  }
  return true;
}();

}  // namespace caffe
