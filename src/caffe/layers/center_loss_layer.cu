#include "caffe/layers/center_loss_layer.hpp"

namespace caffe {

template <typename Dtype>
void CenterLossLayer<Dtype>::Forward_gpu(const vector<Blob<Dtype>*>& bottom,
                                         const vector<Blob<Dtype>*>& top) {
  forward_mode_.reset();
  if (!gpu_) gpu_ = std::make_shared<kernels::Gpu<Dtype>>(rule_);
  kernels::Totals totals{};
  if (outer_ * inner_ > 0) {
    totals = gpu_->Forward(
        {bottom[0]->gpu_data(), bottom[1]->gpu_data(), outer_, dim_, inner_,
         bottom.size() > 2 ? bottom[2]->gpu_data() : nullptr},
        this->blobs_[0]->gpu_data());
  }
  FinishForward(totals, bottom, top);
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Backward_gpu(const vector<Blob<Dtype>*>& top,
                                          const vector<bool>& propagate_down,
                                          const vector<Blob<Dtype>*>& bottom) {
  if (!StartBackward(propagate_down, bottom)) return;
  CollectStage();
  gpu_->Backward(
      {bottom[0]->gpu_data(), nullptr, outer_, dim_, inner_},
      this->blobs_[0]->gpu_data(), top[0]->cpu_diff()[0] / normalizer_,
      propagate_down[0] ? bottom[0]->mutable_gpu_diff() : nullptr, learning());
}

INSTANTIATE_LAYER_GPU_FUNCS(CenterLossLayer);

}  // namespace caffe
