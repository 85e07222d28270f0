#include "caffe/layers/center_loss_layer.hpp"
#include "caffe/layers/labels.hpp"
#include "caffe/system/late_results.hpp"

namespace caffe {

template <typename Dtype>
typename CenterLossLayer<Dtype>::BackwardInputs
CenterLossLayer<Dtype>::InputsOfBackward(const Blob<Dtype>& features,
                                         const Blob<Dtype>& loss) const {
  return {loss.cpu_diff()[0] / normalizer_, features.data()->writes(),
          features.diff()->writes(), this->blobs_[0]->data()->writes()};
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Forward_gpu(const vector<Blob<Dtype>*>& bottom,
                                         const vector<Blob<Dtype>*>& top) {
  forward_mode_.reset();
  done_early_.reset();
  if (!gpu_) gpu_ = std::make_shared<kernels::Gpu<Dtype>>(rule_);
  const int rows = outer_ * inner_;
  if (rows == 0) return FinishForward({}, bottom, top);
  const kernels::Batch<Dtype> batch{
      bottom[0]->gpu_data(),
      bottom[1]->gpu_data(),
      outer_,
      dim_,
      inner_,
      bottom.size() > 2 ? bottom[2]->gpu_data() : nullptr};
  const Dtype* centers = this->blobs_[0]->gpu_data();
  const Step& step = this->step();

  // After a second pass the labels would be gone, and a bad one could not be
  // named.
  if (!LateResults::PutsOff(step) || step.passes > 1) {
    const kernels::PartialTotals found = gpu_->Forward(batch, centers);
    vector<kernels::Totals> parts(found.count);
    caffe_gpu_memcpy(parts.size() * sizeof(parts[0]), found.parts,
                     parts.data());
    return FinishForward(found.Sum(parts.data()), bottom, top);
  }

  // In a step the host does not wait, and so counts the rows itself if it must.
  const kernels::LabelSet& labels = rule_.labels;
  normalizer_ =
      Normalizer(labels.has_ignored ? CheckLabels(*bottom[1], labels.classes,
                                                  true, labels.ignored)
                                    : rows);
  kernels::PartialTotals found;
  if (propagated_ && rows > kernels::kSmallBatch) {
    CollectStage();
    found = gpu_->ForwardAndBackward(batch, centers,
                                     top[0]->cpu_diff()[0] / normalizer_,
                                     bottom[0]->mutable_gpu_diff(), learning());
    done_early_ = InputsOfBackward(*bottom[0], *top[0]);
  } else {
    found = gpu_->Forward(batch, centers);
  }
  forward_mode_ = Caffe::GPU;
  LateResults::Memories tops;
  for (const Blob<Dtype>* blob : top) tops.push_back(blob->data().get());
  const auto finish = [this, found, bottom, top](const kernels::Totals* parts) {
    const ErrorScope scope(this->layer_param_);
    const kernels::Totals totals = found.Sum(parts);
    const auto mode = std::exchange(forward_mode_, std::nullopt);
    CheckBatch(totals, bottom);
    forward_mode_ = mode;
    WriteTops(totals, top);
  };
  LateResults::Read(step, found.parts, found.count, finish, tops);
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Backward_gpu(const vector<Blob<Dtype>*>& top,
                                          const vector<bool>& propagate_down,
                                          const vector<Blob<Dtype>*>& bottom) {
  propagated_ = propagate_down[0];
  if (!StartBackward(propagate_down, bottom)) return;
  const kernels::Batch<Dtype> batch{bottom[0]->gpu_data(), nullptr, outer_,
                                    dim_, inner_};
  if (std::exchange(done_early_, std::nullopt) ==
      InputsOfBackward(*bottom[0], *top[0])) {
    if (learning()) gpu_->KeepStage(batch);
    return;
  }
  CollectStage();
  gpu_->Backward(
      batch, this->blobs_[0]->gpu_data(), top[0]->cpu_diff()[0] / normalizer_,
      propagate_down[0] ? bottom[0]->mutable_gpu_diff() : nullptr, learning());
}

INSTANTIATE_LAYER_GPU_FUNCS(CenterLossLayer);

}  // namespace caffe
