#include "caffe/forks/translate.hpp"

#include <algorithm>
#include <map>
#include <string>

#include "caffe/forks/unknown_names.hpp"
#include "caffe/layer_factory.hpp"

namespace caffe::forks {
namespace {

void AsNormalize(LayerParameter* layer, float eps) {
  layer->set_type("Normalize");
  layer->mutable_normalize_param()->set_per_sample(true);
  layer->mutable_normalize_param()->set_eps(eps);
}

void FromNormalization(LayerParameter* layer) {
  AsNormalize(layer, 0);
  if (layer->normalization_param().norm() == NormalizationParameter::L1) {
    layer->mutable_normalize_param()->set_normalize_type("L1");
  }
  layer->clear_normalization_param();
}

void FromLabelSpecificAdd(LayerParameter* layer) {
  const LabelSpecificAddParameter& add = layer->label_specific_add_param();
  MarginParameter* margin = layer->mutable_margin_param();
  margin->set_margin(-(add.has_bias_base() ? add.bias_base() : add.bias()));
  margin->set_only_above_margin(true);
  margin->set_in_test(add.transform_test());
  if (add.has_bias_base()) {
    MarginParameter::Annealing* annealing = margin->mutable_annealing();
    annealing->set_gamma(add.bias_gamma());
    annealing->set_power(add.bias_power());
    annealing->set_start(add.iteration());
    annealing->set_min(-add.bias_max());
    annealing->set_max(-add.bias_min());
  }
  layer->set_type("Margin");
  layer->clear_label_specific_add_param();
}

void FromCosinAddm(LayerParameter* layer) {
  MarginParameter* margin = layer->mutable_margin_param();
  margin->set_type(MarginParameter::ANGLE);
  margin->set_margin(layer->cosin_add_m_param().m());
  margin->set_in_test(layer->cosin_add_m_param().transform_test());
  layer->set_type("Margin");
  layer->clear_cosin_add_m_param();
}

void AsConvolution(LayerParameter* layer) {
  layer->set_type("Convolution");
  // Such files say `engine: CAFFE` to avoid an old cuDNN's slow groups.
  layer->mutable_convolution_param()->clear_engine();
}

void FromConvolutionDepthwise(LayerParameter* layer) {
  AsConvolution(layer);
  layer->mutable_convolution_param()->set_depthwise(true);
}

const std::map<std::string, void (*)(LayerParameter*)> kSpellings = {
    {"ConvolutionDepthwise", FromConvolutionDepthwise},
    {"CosinAddm", FromCosinAddm},
    {"DepthwiseConvolution", AsConvolution},
    {"L2Norm", [](LayerParameter* layer) { AsNormalize(layer, 1e-12); }},
    {"LabelSpecificAdd", FromLabelSpecificAdd},
    {"NormL2", [](LayerParameter* layer) { AsNormalize(layer, 1e-7); }},
    {"Normalization", FromNormalization},
    {"SimpleNormalize", [](LayerParameter* layer) { AsNormalize(layer, 0); }},
};

/// Puts a layer in `net` that negates the scores, and has `accuracy` read
/// those.
void NegateScores(LayerParameter* accuracy, NetParameter* net) {
  LayerParameter* negation = net->add_layer();
  const std::string& scores = accuracy->bottom(0);
  negation->set_name(scores + "_negated_" + std::to_string(net->layer_size()));
  negation->set_type("Power");
  negation->add_bottom(scores);
  negation->add_top(negation->name());
  negation->mutable_power_param()->set_scale(-1);
  accuracy->set_bottom(0, negation->name());
}

/// Reads the fields that forks gave Caffe's own layers. `net` has the layers
/// before this one.
void TranslateFields(LayerParameter* layer, NetParameter* net) {
  const std::string type = layer->type();
  if (type == "InnerProduct" && layer->inner_product_param().normalize()) {
    layer->set_type("NormalizedInnerProduct");
  }
  const ScaleParameter& scale = layer->scale_param();
  if (type == "Scale" && (scale.has_min_value() || scale.has_max_value())) {
    layer->set_type("ClampedScale");
  }
  if (layer->pooling_param().has_ceil_mode()) {
    PoolingParameter* pooling = layer->mutable_pooling_param();
    const auto mode =
        pooling->ceil_mode() ? PoolingParameter::CEIL : PoolingParameter::FLOOR;
    REFUSE_IF(pooling->has_round_mode() && pooling->round_mode() != mode)
        << "ceil_mode and round_mode disagree. Remove one of them.";
    pooling->set_round_mode(mode);
    pooling->clear_ceil_mode();
  }
  if (layer->accuracy_param().has_min_is_better()) {
    if (type == "Accuracy" && layer->accuracy_param().min_is_better() &&
        layer->bottom_size()) {
      NegateScores(layer, net);
    }
    layer->mutable_accuracy_param()->clear_min_is_better();
  }
  if (layer->softmax_param().has_normalize_type()) {
    const std::string& kind = layer->softmax_param().normalize_type();
    REFUSE_IF(type == "SoftmaxWithLoss" && kind != "Softmax")
        << "normalize_type: \"" << kind << "\" belongs to a fork of Caffe, "
        << "where it pairs another loss with softmax's gradient. Remove it.";
    layer->mutable_softmax_param()->clear_normalize_type();
  }
}

bool IsRegistered(const std::string& type) {
  return LayerRegistry<float>::Registry().count(type) ||
         LayerRegistry<double>::Registry().count(type);
}

}  // namespace

bool IsKnownType(const std::string& type) {
  // Python is Caffe's own, though only pycaffe registers it.
  return IsRegistered(type) || kSpellings.count(type) || type == "Python";
}

void Translate(const NetParameter& file, NetParameter* net) {
  google::protobuf::RepeatedPtrField<LayerParameter> layers;
  layers.Swap(net->mutable_layer());
  for (LayerParameter& layer : layers) {
    if (!IsKnownType(layer.type())) {
      UnknownNames unknown;
      unknown.AddTypes(file);
      throw Error(unknown.Message());
    }
    const ErrorScope scope(layer);
    // A program that has linked the fork's own layer keeps it.
    const auto spelling = kSpellings.find(layer.type());
    if (spelling != kSpellings.end() && !IsRegistered(layer.type())) {
      spelling->second(&layer);
    }
    TranslateFields(&layer, net);
    net->add_layer()->Swap(&layer);
  }
}

}  // namespace caffe::forks
