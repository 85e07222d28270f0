#ifndef CAFFE_LAYERS_CENTER_LOSS_SETTINGS_HPP_
#define CAFFE_LAYERS_CENTER_LOSS_SETTINGS_HPP_

#include <string>

#include "caffe/proto/caffe.pb.h"
#include "kernels/center_loss/distance.hpp"

namespace caffe {

/// What a CenterLoss layer's parameter means, whichever fork it was written
/// for. docs/forks.md has the table.
struct CenterLossSettings {
  /// Throws if the settings are out of range or contradict each other.
  static CenterLossSettings From(const LayerParameter& layer);

  int classes;
  double alpha;
  float loss_weight;
  LossParameter::NormalizationMode normalization;
  kernels::Distance distance;
  /// How another fork's form was read; empty for our own.
  std::string translation;
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_CENTER_LOSS_SETTINGS_HPP_
