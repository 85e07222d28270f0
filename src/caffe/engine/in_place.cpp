#include "caffe/engine/in_place.hpp"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include "caffe/common.hpp"

namespace caffe::engine {
namespace {

bool IsOneOf(const LayerParameter& layer,
             std::initializer_list<const char*> types) {
  return std::find(types.begin(), types.end(), layer.type()) != types.end();
}

bool RunsInPlace(const LayerParameter& layer) {
  // In place, these take their mask from the output's sign.
  if (layer.type() == "ReLU") return layer.relu_param().negative_slope() >= 0;
  if (layer.type() == "ELU") return layer.elu_param().alpha() >= 0;
  return IsOneOf(
      layer, {"BatchNorm", "Bias", "Dropout", "Exp", "Margin", "PReLU",
              "Python", "Scale", "Sigmoid", "Softmax", "TanH", "Threshold"});
}

/// Whether it neither reads its top again nor shares it with another blob.
bool IsDoneWithTop(const LayerParameter& layer) {
  if (layer.type() == "Eltwise") {
    return layer.eltwise_param().operation() != EltwiseParameter::PROD;
  }
  if (layer.type() == "Power") return layer.power_param().power() == 1;
  if (layer.type() == "Concat") return layer.bottom_size() > 1;
  if (layer.type() == "Slice") return layer.top_size() > 1;
  return layer.bottom_size() == 0 ||
         IsOneOf(layer,
                 {"BatchNorm", "Bias", "Classifier", "Convolution", "Crop",
                  "Deconvolution", "Dropout", "Embed", "InnerProduct", "Margin",
                  "Pooling", "PReLU", "Python", "Scale"});
}

/// A blob's present values.
struct Contents {
  std::vector<std::string*> names;  ///< Each mention since they were made.
  bool input = false, needed = false;
  const LayerParameter* writer = nullptr;
};

}  // namespace

void SeparateUnsafeInPlace(NetParameter* net) {
  std::map<std::string, Contents> blobs;
  for (LayerParameter& layer : *net->mutable_layer()) {
    for (int i = 0; i < layer.top_size(); ++i) {
      const std::string name = layer.top(i);
      Contents& blob = blobs[name];
      // Dropout keeps the signs that ReLU needs, wherever a gradient is left.
      const bool keeps_signs = blob.writer && blob.writer->type() == "ReLU" &&
                               layer.type() == "Dropout";
      bool in_place =
          i < layer.bottom_size() && layer.bottom(i) == name && blob.writer;
      if (in_place) blob.names.push_back(layer.mutable_bottom(i));
      const bool unsafe =
          in_place && (!RunsInPlace(layer) || (blob.needed && !keeps_signs));
      if (unsafe && blob.input) {
        // An input must keep its name. These layers are right going forward.
        REFUSE_IF(net->force_backward() ||
                  !(RunsInPlace(layer) ||
                    IsOneOf(layer, {"BNLL", "Clip", "ELU", "Log", "MVN",
                                    "Power", "ReLU"})))
            << "Layer '" << layer.name() << "' cannot overwrite the input '"
            << name << "', whose values are still needed. Give its top "
            << "another name.";
      } else if (unsafe) {
        for (std::string* mention : blob.names) {
          *mention = name + "_before_" + layer.name();
        }
        in_place = false;
      }
      if (!in_place) blob = {{}, layer.type() == "Input"};
      blob.names.push_back(layer.mutable_top(i));
      blob.needed |= !IsDoneWithTop(layer);
      blob.writer = &layer;
    }
  }
}

}  // namespace caffe::engine
