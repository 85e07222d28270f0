#include "caffe/solver/statistics.hpp"

#include <algorithm>
#include <utility>

#include "kernels/step_kernels.hpp"

namespace caffe {

template <typename Dtype>
void Statistics<Dtype>::Add(Layer<Dtype>& layer) {
  const bool all = string(layer.type()) == "BatchNorm";
  if (!all && !dynamic_cast<OverwritesWeights*>(&layer)) return;
  for (const auto& blob : layer.blobs()) {
    live_.push_back(blob.get());
    before_.emplace_back(new Blob<Dtype>);
    if (!all) break;
  }
}

template <typename Dtype>
void Statistics<Dtype>::Copy(bool back) {
  vector<kernels::Span<Dtype>> spans;
  for (size_t i = 0; i < live_.size(); ++i) {
    Blob<Dtype>*from = live_[i], *to = before_[i].get();
    if (back) std::swap(from, to);
    to->ReshapeLike(*from);
    if (Caffe::mode() == Caffe::CPU) {
      std::copy_n(from->cpu_data(), from->count(), to->mutable_cpu_data());
    } else {
      spans.push_back({from->gpu_data(), to->mutable_gpu_data(), to->count()});
    }
  }
#ifndef CPU_ONLY
  kernels::CopyOnGpu(spans);
#endif
}

template <typename Dtype>
void Statistics<Dtype>::Save() {
  Copy(false);
  saved_ = true;
}

template <typename Dtype>
void Statistics<Dtype>::PutBack() {
  if (std::exchange(saved_, false)) Copy(true);
}

template <typename Dtype>
const Blob<Dtype>& Statistics<Dtype>::Committed(const Blob<Dtype>& blob) const {
  // Layers that share a param have a blob each, with one memory.
  for (size_t i = 0; saved_ && blob.count() && i < live_.size(); ++i) {
    if (live_[i]->data() == blob.data()) return *before_[i];
  }
  return blob;
}

template <typename Dtype>
void Statistics<Dtype>::Amend(Layer<Dtype>& layer,
                              LayerParameter* written) const {
  for (size_t i = 0; i < layer.blobs().size(); ++i) {
    const Blob<Dtype>& blob = Committed(*layer.blobs()[i]);
    if (&blob != layer.blobs()[i].get())
      blob.ToProto(written->mutable_blobs(i));
  }
}

INSTANTIATE_CLASS(Statistics);

}  // namespace caffe
