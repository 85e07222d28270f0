#include "caffe/layers/layer_norm_layer.hpp"

namespace caffe {

template <typename Dtype>
void LayerNormLayer<Dtype>::LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                                       const vector<Blob<Dtype>*>& top) {
  const float eps = this->layer_param_.layer_norm_param().eps();
  REFUSE_IF(!(eps > 0)) << "eps is " << eps
                        << ". Set it to a small number above 0.";
  REFUSE_IF(bottom[0]->num_axes() < 2)
      << "The bottom needs its channels on axis 1.";
  if (this->blobs_.empty()) {
    for (const Dtype start : {1, 0}) {
      const auto& blob = this->blobs_.emplace_back(
          new Blob<Dtype>(vector<int>{bottom[0]->shape(1)}));
      caffe_set(blob->count(), start, blob->mutable_cpu_data());
    }
  }
  REFUSE_IF(this->blobs_.size() != 2)
      << "It needs two blobs: a scale and a bias.";
  this->param_propagate_down_.resize(2, true);
}

template <typename Dtype>
void LayerNormLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                    const vector<Blob<Dtype>*>& top) {
  const Blob<Dtype>& x = *bottom[0];
  for (const auto& blob : this->blobs_) {
    REFUSE_IF(x.num_axes() < 2 || x.shape(1) != blob->count())
        << "The bottom has shape " << x.shape_string()
        << ", but the weights are for " << blob->count() << " channels.";
  }
  shape_ = {x.shape(0), x.count(2), x.shape(1), x.count(2) == 1};
  top[0]->ReshapeLike(x);
}

template <typename Dtype>
void LayerNormLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                        const vector<Blob<Dtype>*>& top) {
  Run<Dtype>(shape_, rows::Data(bottom[0]), nullptr, rows::MutableData(top[0]));
}

template <typename Dtype>
void LayerNormLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                         const vector<bool>& propagate_down,
                                         const vector<Blob<Dtype>*>& bottom) {
  Blob<Dtype> unwanted(bottom[0]->shape());
  Run(shape_, rows::Data(bottom[0]), rows::Diff(top[0]),
      rows::MutableDiff(propagate_down[0] ? bottom[0] : &unwanted));
}

INSTANTIATE_CLASS(LayerNormLayer);
REGISTER_LAYER_CLASS(LayerNorm);

}  // namespace caffe
