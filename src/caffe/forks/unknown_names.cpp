#include "caffe/forks/unknown_names.hpp"

#include "caffe/forks/translate.hpp"

namespace caffe::forks {

void UnknownNames::AddField(const std::string& place,
                            const std::string& complaint) {
  if (!seen_.insert(complaint).second) return;
  lines_ += place + ": " + complaint;
  if (complaint.find("\"norm_param\"") != std::string::npos) {
    lines_ += " It is for SSD's Normalize, which is not the Normalize here.";
  }
  lines_ += "\n";
}

void UnknownNames::AddTypes(const NetParameter& net) {
  for (const LayerParameter& layer : net.layer()) {
    if (IsKnownType(layer.type()) || !seen_.insert(layer.type()).second) {
      continue;
    }
    lines_ += "Layer '" + layer.name() + "': Unknown layer type: " +
              (layer.type().empty() ? "none is given" : layer.type()) + ".\n";
  }
}

std::string UnknownNames::Message() const {
  return lines_ +
         "Unless it is misspelled or misplaced, each of these belongs to a "
         "fork of Caffe. Correct it, remove it or replace it: docs/forks.md "
         "lists what is read from forks.";
}

}  // namespace caffe::forks
