#include "caffe/system/error.hpp"

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "caffe/common.hpp"
#include "caffe/proto/caffe.pb.h"

namespace caffe {

static thread_local const LayerParameter* layer_in_scope = nullptr;

Error Error::InScope(const std::string& message) {
  if (!layer_in_scope) return Error(message);
  return Error("Layer '" + layer_in_scope->name() + "' (" +
               layer_in_scope->type() + "): " + message);
}

Diverged::Diverged(const std::string& symptom)
    : Error(
          InScope(symptom +
                  ": training has diverged. This step changed nothing. Lower "
                  "base_lr or loss_weight, set warmup_iter or clip_gradients, "
                  "and check the input for NaN.")) {}

ErrorScope::ErrorScope(const LayerParameter& layer) : outer_(layer_in_scope) {
  layer_in_scope = &layer;
}

ErrorScope::~ErrorScope() { layer_in_scope = outer_; }

Failure::Failure(const char* file, int line)
    : place_(" [" + std::filesystem::path(file).filename().string() + ":" +
             std::to_string(line) + "]") {}

Failure::~Failure() noexcept(false) {
  if (Caffe::mode() == Caffe::GPU) ClearGpuError();
  throw Error::InScope(message_.str() + place_);
}

void ExitWithError(const std::exception& error) {
  std::fprintf(stderr, "Error: %s\n", error.what());
  std::_Exit(1);
}

}  // namespace caffe
