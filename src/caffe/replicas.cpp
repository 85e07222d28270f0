#include "caffe/replicas.hpp"

#include <algorithm>

namespace caffe {

// Null outside a step, where a rank may run its net alone.
static thread_local Replicas* stepping_replicas = nullptr;

Replicas::~Replicas() {
  if (stepping_replicas == this) stepping_replicas = nullptr;
}

void Replicas::BeginStep() { stepping_replicas = this; }

void Replicas::EndStep(const std::vector<LayerState*>& states) {
  stepping_replicas = nullptr;
  for (LayerState* state : states) state->Merge(AllGather(state->Export()));
}

std::vector<std::string> Replicas::Gather(const std::string& mine) {
  if (!stepping_replicas) return {mine};
  return stepping_replicas->AllGather(mine);
}

double Replicas::Normalizer(int valid_count) {
  const auto counts = Gather(std::to_string(valid_count));
  double total = 0;
  for (const std::string& count : counts) total += std::stoi(count);
  return std::max(1.0, total) / counts.size();
}

}  // namespace caffe
