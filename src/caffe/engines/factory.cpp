#include "caffe/engines/factory.hpp"

#include <boost/algorithm/string/predicate.hpp>
#include <boost/make_shared.hpp>
#include <cstdlib>
#include <string>

#include "caffe/engines/layers.hpp"

namespace caffe::engines {
namespace {

template <typename Parameter>
bool AsksForCaffe(const Parameter& param) {
  return param.engine() == Parameter::CAFFE;
}

}  // namespace

bool Enabled() {
  const char* engine = std::getenv("CAFFE_ENGINE");
  if (!engine || !*engine || boost::iequals(engine, "DEFAULT")) return true;
  CHECK(boost::iequals(engine, "CAFFE"))
      << "The environment sets CAFFE_ENGINE to '" << engine
      << "'. Set it to CAFFE for Caffe's original layers, or to DEFAULT.";
  return false;
}

template <>
shared_ptr<Layer<float>> Create(const LayerParameter& param) {
  using boost::make_shared;
  if (!Enabled()) return nullptr;
  const std::string& type = param.type();
  if (type == "Convolution" && !AsksForCaffe(param.convolution_param())) {
    return make_shared<Convolution>(param);
  }
  if (type == "ReLU" && !AsksForCaffe(param.relu_param())) {
    return make_shared<ReLU>(param);
  }
  if (type == "Pooling" && !AsksForCaffe(param.pooling_param())) {
    return make_shared<Pooling>(param);
  }
  if (type == "Eltwise") return make_shared<Eltwise>(param);
  if (type == "InnerProduct") return make_shared<InnerProduct>(param);
  // On a GPU, Caffe's own choice is cuDNN's softmax.
  if (type == "Softmax" && !AsksForCaffe(param.softmax_param()) &&
      Caffe::mode() == Caffe::CPU) {
    return make_shared<Softmax>(param);
  }
  if (type == "PReLU") return make_shared<PReLU>(param);
  if (type == "BatchNorm") return make_shared<BatchNorm>(param);
  if (type == "Scale") return make_shared<Scale>(param);
  if (type == "Split") return make_shared<Split>(param);
  return nullptr;
}

template <>
shared_ptr<Layer<double>> Create(const LayerParameter&) {
  return nullptr;
}

}  // namespace caffe::engines
