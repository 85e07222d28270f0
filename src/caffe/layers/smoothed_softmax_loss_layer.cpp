#include "caffe/layers/smoothed_softmax_loss_layer.hpp"

#include <numeric>

#include "caffe/system/late_results.hpp"
#include "kernels/target_kernels.hpp"

namespace caffe {

template <typename Dtype>
void SmoothedSoftmaxLossLayer<Dtype>::LayerSetUp(
    const vector<Blob<Dtype>*>& bottom, const vector<Blob<Dtype>*>& top) {
  const float smoothing = this->layer_param_.softmax_param().label_smoothing();
  REFUSE_IF(!(smoothing >= 0 && smoothing <= 1))
      << "label_smoothing is " << smoothing << ". Set it between 0 and 1; 0.1 "
      << "is usual.";
  Plain::LayerSetUp(bottom, top);
}

template <typename Dtype>
void SmoothedSoftmaxLossLayer<Dtype>::Forward_cpu(
    const vector<Blob<Dtype>*>& bottom, const vector<Blob<Dtype>*>& top) {
  rows::OnGpu() ? Plain::Forward_gpu(bottom, top)
                : Plain::Forward_cpu(bottom, top);
  const int size = bottom[1]->count();
  labels_ = rows::CheckedLabels(this->layer_param_, *bottom[1],
                                bottom[0]->shape(this->softmax_axis_));
  rows::Run(size, labels_.classes,
            kernels::TargetLeads<Dtype>{
                {labels_, rows::Data(bottom[1]), this->inner_num_},
                rows::Data(bottom[0]),
                leads_.Resize(size).mutable_data()});
  const Dtype* labels = bottom[1]->cpu_data();
  const int valid = std::count_if(labels, labels + size, [&](Dtype label) {
    return labels_.ClassOf(label) >= 0;
  });
  weight_ = this->layer_param_.softmax_param().label_smoothing() /
            this->get_normalizer(this->normalization_, valid);
  LateResults::Read(
      this->step(), leads_.data(), size,
      [size, weight = weight_, loss = top[0]](const Dtype* leads) {
        loss->mutable_cpu_data()[0] +=
            weight * std::accumulate(leads, leads + size, 0.0);
      },
      {top[0]->data().get()});
}

template <typename Dtype>
void SmoothedSoftmaxLossLayer<Dtype>::Backward_cpu(
    const vector<Blob<Dtype>*>& top, const vector<bool>& propagate_down,
    const vector<Blob<Dtype>*>& bottom) {
  rows::OnGpu() ? Plain::Backward_gpu(top, propagate_down, bottom)
                : Plain::Backward_cpu(top, propagate_down, bottom);
  if (!propagate_down[0]) return;
  rows::Run(leads_.size(), labels_.classes,
            kernels::TargetLeadDiffs<Dtype>{
                {labels_, rows::Data(bottom[1]), this->inner_num_},
                weight_ * top[0]->cpu_diff()[0],
                rows::MutableDiff(bottom[0])});
}

template <typename Dtype>
shared_ptr<Layer<Dtype>> GetSoftmaxWithLossLayer(const LayerParameter& param) {
  return shared_ptr<Layer<Dtype>>(
      param.softmax_param().label_smoothing() == 0
          ? new SoftmaxWithLossLayer<Dtype>(param)
          : new SmoothedSoftmaxLossLayer<Dtype>(param));
}

INSTANTIATE_CLASS(SmoothedSoftmaxLossLayer);
REGISTER_LAYER_CREATOR(SoftmaxWithLoss, GetSoftmaxWithLossLayer);

}  // namespace caffe
