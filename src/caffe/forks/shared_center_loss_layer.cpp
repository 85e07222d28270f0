#include "caffe/forks/shared_center_loss_layer.hpp"

#include <cmath>

#include "caffe/filler.hpp"
#include "caffe/layers/center_loss_settings.hpp"

namespace caffe {

template <typename Dtype>
void SharedCenterLossLayer<Dtype>::LayerSetUp(
    const vector<Blob<Dtype>*>& bottom, const vector<Blob<Dtype>*>& top) {
  const int dim =
      forks::FeatureSize(bottom, param().axis(), param().num_output());
  REFUSE_IF(!(param().eps() >= 0 && std::isfinite(param().eps())))
      << "eps is " << param().eps() << ". Give a small number, such as 1e-5.";
  // The margin has CenterLoss's meaning, and so its limits.
  LayerParameter plain;
  CenterLossParameter* alike = plain.mutable_center_loss_param();
  alike->set_num_output(classes());
  alike->set_margin(param().margin());
  if (param().type() == SharedCenterLossParameter::COSINE) {
    alike->set_type(CenterLossParameter::COSINE);
  }
  CenterLossSettings::From(plain);

  LayerParameter& layer = this->layer_param_;
  if (layer.loss_weight_size() == 0) layer.add_loss_weight(1);
  if (layer.loss_weight_size() < int(top.size())) layer.add_loss_weight(0);

  const auto add = [&](const vector<int>& shape, const FillerParameter& with) {
    this->blobs_.emplace_back(new Blob<Dtype>(shape));
    shared_ptr<Filler<Dtype>>(GetFiller<Dtype>(with))
        ->Fill(this->blobs_.back().get());
  };
  if (this->blobs_.empty()) {
    add({classes(), dim}, param().center_filler());
    add({classes()}, param().gamma_filler());
  }
  this->param_propagate_down_.resize(2, true);
}

template <typename Dtype>
void SharedCenterLossLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                           const vector<Blob<Dtype>*>& top) {
  const vector<int> table{
      classes(), forks::FeatureSize(bottom, param().axis(), classes())};
  REFUSE_IF(this->blobs_.size() != 2 || this->blobs_[0]->shape() != table ||
            gamma()->count() != classes())
      << "For this feature it needs two blobs: " << classes() << " x "
      << table[1] << " directions, and " << classes()
      << " lengths. Only the batch may change size.";
  for (Blob<Dtype>* scalar : top) scalar->Reshape(vector<int>());
}

template <typename Dtype>
void SharedCenterLossLayer<Dtype>::Forward_cpu(
    const vector<Blob<Dtype>*>& bottom, const vector<Blob<Dtype>*>& top) {
  seen_.clear();
  labels_ = rows::CheckedLabels(this->layer_param_, *bottom[1], classes());
  this->NormalizeWeights(0, param().eps());
  const auto in = forks::Labelled(bottom, labels_, this->weights());
  const int size = bottom[1]->count();
  rows::Run(size, in.dim,
            kernels::SharedPulls<Dtype>{
                in, param().type() == SharedCenterLossParameter::COSINE,
                param().margin(), rows::Data(gamma()),
                pulls_.Resize(size).mutable_data()});
  const kernels::SharedPull<Dtype>* pulls = pulls_.host();
  double twice_loss = 0, pull = 0;
  for (int i = 0; i < size; ++i) {
    twice_loss += pulls[i].twice_loss;
    pull += pulls[i].pull;
  }
  top[0]->mutable_cpu_data()[0] = twice_loss / size / 2;
  if (top.size() > 1) top[1]->mutable_cpu_data()[0] = pull;
  seen_ = bottom[0]->shape();
}

template <typename Dtype>
void SharedCenterLossLayer<Dtype>::Backward_cpu(
    const vector<Blob<Dtype>*>& top, const vector<bool>& propagate_down,
    const vector<Blob<Dtype>*>& bottom) {
  rows::CheckForwardRan(seen_, *bottom[0]);
  const auto in = forks::Labelled(bottom, labels_, this->weights());
  const int size = pulls_.size();
  const Dtype* gammas = rows::Data(gamma());
  if (propagate_down[0]) {
    rows::Run(size, in.dim,
              kernels::SharedPullDiffs<Dtype>{in, top[0]->cpu_diff()[0] / size,
                                              gammas, pulls_.data(),
                                              rows::MutableDiff(bottom[0])});
  }
  if (!this->param_propagate_down(1)) return;
  Dtype* diffs = rows::MutableDiff(gamma());
  if (param().gamma_shared()) {
    rows::Run(1, classes(),
              kernels::CommonGammaDiffs<Dtype>{classes(), size, param().eps(),
                                               pulls_.data(), gammas, diffs});
  } else {
    rows::Run(size, size,
              kernels::OwnGammaDiffs<Dtype>{in.targets, size, pulls_.data(),
                                            gammas, diffs});
  }
}

INSTANTIATE_CLASS(SharedCenterLossLayer);
REGISTER_LAYER_CLASS(SharedCenterLoss);

}  // namespace caffe
