#ifndef CAFFE_LAYERS_ACTIVATION_LAYER_HPP_
#define CAFFE_LAYERS_ACTIVATION_LAYER_HPP_

#include <optional>
#include <vector>

#include "caffe/layers/neuron_layer.hpp"
#include "kernels/activations.hpp"

namespace caffe {

/// The layer's row in kernels/activations.hpp, with its settings, if it has
/// one.
std::optional<kernels::Activation> ActivationOf(const LayerParameter& layer);

/// The layer of each row that Caffe lacks, such as HardSwish and GELU.
template <typename Dtype>
class ActivationLayer : public NeuronLayer<Dtype> {
 public:
  using NeuronLayer<Dtype>::NeuronLayer;
  const char* type() const override {
    return this->layer_param_.type().c_str();
  }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;

 private:
  void Run(const Blob<Dtype>* x, const Dtype* dy, Dtype* out) const;
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_ACTIVATION_LAYER_HPP_
