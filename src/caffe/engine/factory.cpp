#include "caffe/engine/factory.hpp"

#include <boost/algorithm/string/predicate.hpp>
#include <boost/make_shared.hpp>
#include <cstdlib>
#include <string>

#include "caffe/engine/layers.hpp"
#include "caffe/engine/settings.hpp"

namespace caffe::engine {
namespace {

template <typename Parameter>
bool AsksForCaffe(const Parameter& param) {
  return param.engine() == Parameter::CAFFE;
}

}  // namespace

Engine ChosenEngine() {
  const char* name = std::getenv("CAFFE_ENGINE");
  if (!name || !*name || boost::iequals(name, "DEFAULT"))
    return Engine::kDefault;
  if (boost::iequals(name, "GRAPH")) return Engine::kGraph;
  if (boost::iequals(name, "ONEDNN")) return Engine::kOneDnn;
  REFUSE_IF(!boost::iequals(name, "CAFFE"))
      << "The environment sets CAFFE_ENGINE to '" << name
      << "'. Set it to DEFAULT, to CAFFE for Caffe's original layers, to GRAPH "
         "for CUDA graphs, or to ONEDNN for oneDNN's convolutions.";
  return Engine::kCaffe;
}

bool Enabled() { return ChosenEngine() != Engine::kCaffe; }

template <>
shared_ptr<Layer<float>> Create(const LayerParameter& param) {
  using boost::make_shared;
  if (!Enabled()) return nullptr;
  const std::string type(param.type());
  if (type == "Convolution" && !AsksForCaffe(param.convolution_param())) {
    return make_shared<Convolution>(param);
  }
  if (type == "ReLU" && !AsksForCaffe(param.relu_param())) {
    return make_shared<ReLU>(param);
  }
  if (type == "Pooling" && !AsksForCaffe(param.pooling_param())) {
    return make_shared<Pooling>(param);
  }
  if (type == "InnerProduct") return make_shared<InnerProduct>(param);
  // On a GPU, Caffe's own choice is cuDNN's softmax.
  if (type == "Softmax" && !AsksForCaffe(param.softmax_param()) &&
      Caffe::mode() == Caffe::CPU) {
    return make_shared<Softmax>(param);
  }
  return nullptr;
}

template <>
shared_ptr<Layer<double>> Create(const LayerParameter&) {
  return nullptr;
}

}  // namespace caffe::engine
