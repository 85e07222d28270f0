#include "caffe/layers/center_loss_settings.hpp"

#include <climits>
#include <cmath>
#include <optional>

#include "caffe/system/error.hpp"

namespace caffe {
namespace {

constexpr float kClusterNumLossWeight = 0.003f;

kernels::Distance ReadDistance(const CenterLossParameter& param) {
  const bool cosine = param.type() == CenterLossParameter::COSINE;
  const float margin = param.margin();
  if (param.distance_type() == "L1") {
    REFUSE_IF(cosine || margin != 0) << "distance_type: \"L1\" takes no type: "
                                        "COSINE and no margin. Keep one.";
    return kernels::Distance::kL1;
  }
  REFUSE_IF(param.distance_type() != "L2")
      << "distance_type is \"" << param.distance_type()
      << "\". Give \"L2\" or \"L1\".";
  REFUSE_IF(cosine && !(margin > -1 && margin <= 1))
      << "margin is " << margin << ". Give a cosine above -1 and at most 1.";
  REFUSE_IF(!cosine && !(margin >= 0 && std::isfinite(margin)))
      << "margin is " << margin << ". Give a distance of 0 or more.";
  return cosine ? kernels::Distance::kCosine : kernels::Distance::kL2;
}

int ReadClasses(const CenterLossParameter& param) {
  REFUSE_IF(param.has_cluster_num() && param.has_num_output())
      << "num_output and cluster_num scale the loss differently. Keep one.";
  const uint32_t classes =
      param.has_cluster_num() ? param.cluster_num() : param.num_output();
  REFUSE_IF(classes == 0 || classes > INT_MAX)
      << "num_output is " << classes << ". Set center_loss_param { num_output }"
      << " to the number of classes in the data set.";
  return classes;
}

float ReadLossWeight(const LayerParameter& layer) {
  const CenterLossParameter& param = layer.center_loss_param();
  std::optional<float> inner;
  if (param.has_cluster_num()) inner = kClusterNumLossWeight;
  if (param.has_loss_weight()) inner = param.loss_weight();
  const float weight =
      layer.loss_weight_size() ? layer.loss_weight(0) : inner.value_or(1);
  REFUSE_IF(!std::isfinite(weight))
      << "loss_weight is " << weight << ". Give a finite number.";
  REFUSE_IF(inner && *inner != weight)
      << "loss_weight is " << weight << " on the layer and " << *inner
      << (param.has_loss_weight() ? "" : " by default")
      << " in center_loss_param. Keep one, or make them equal.";
  return weight;
}

LossParameter::NormalizationMode ReadNormalization(
    const LayerParameter& layer) {
  const LossParameter& loss = layer.loss_param();
  if (loss.has_normalization()) return loss.normalization();
  if (loss.has_normalize()) {
    return loss.normalize() ? LossParameter::VALID : LossParameter::BATCH_SIZE;
  }
  return layer.center_loss_param().has_cluster_num() ? LossParameter::NONE
                                                     : LossParameter::VALID;
}

}  // namespace

CenterLossSettings CenterLossSettings::From(const LayerParameter& layer) {
  const CenterLossParameter& param = layer.center_loss_param();
  CenterLossSettings settings{ReadClasses(param), param.alpha(),
                              ReadLossWeight(layer), ReadNormalization(layer),
                              ReadDistance(param)};

  const char* form = nullptr;
  if (param.has_cluster_num()) {
    settings.alpha *= settings.loss_weight;
    form = "cluster_num scales alpha by loss_weight";
  } else if (layer.param_size() && layer.param(0).lr_mult() == 0 &&
             !param.has_alpha()) {
    settings.alpha = 0;
    form = "lr_mult: 0 freezes the centers";
  } else if (layer.param_size()) {
    form = "lr_mult and decay_mult do not apply to centers";
  } else if (param.has_loss_weight()) {
    form = "the loss_weight in center_loss_param is the layer's";
  }
  REFUSE_IF(!(settings.alpha >= 0 && settings.alpha <= 1))
      << (param.has_cluster_num() ? "alpha * loss_weight is " : "alpha is ")
      << settings.alpha << ". Give a center rate from 0 to 1; 0.5 is usual.";
  if (form) {
    std::ostringstream text;
    text << form << "; using num_output: " << settings.classes
         << ", alpha: " << settings.alpha
         << ", loss_weight: " << settings.loss_weight << ", normalization: "
         << LossParameter::NormalizationMode_Name(settings.normalization);
    settings.translation = text.str();
  }
  return settings;
}

}  // namespace caffe
