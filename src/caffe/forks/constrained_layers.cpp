#include "caffe/forks/constrained_layers.hpp"

#include <limits>

#include "caffe/layers/rows.hpp"
#include "kernels/fork_kernels.hpp"

namespace caffe {

template <typename Dtype>
Blob<Dtype>* ConstrainedLayer<Dtype>::Constrained(Blob<Dtype>* stored) {
  if (this->phase_ == TRAIN) return stored;
  copy_.ReshapeLike(*stored);
  copy_.ShareDiff(*stored);
  return &copy_;
}

template <typename Dtype>
void ConstrainedLayer<Dtype>::NormalizeWeights(Dtype inside, Dtype outside) {
  const Blob<Dtype>* stored = this->blobs_[0].get();
  const int dim = stored->count(1);
  rows::Run(stored->shape(0), dim,
            kernels::UnitRows<Dtype>{dim, inside, outside, rows::Data(stored),
                                     rows::MutableData(weights())});
}

template <typename Dtype>
void WrappingLayer<Dtype>::LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                                      const vector<Blob<Dtype>*>& top) {
  LayerParameter param = InnerParameter();
  param.set_name(this->layer_param_.name());
  inner_ = LayerRegistry<Dtype>::CreateLayer(param);
  inner_->blobs() = this->blobs_;
  inner_->SetUp(InnerBottom(bottom), {top[0]});
  this->blobs_ = inner_->blobs();
  this->param_propagate_down_.resize(this->blobs_.size(), true);
}

template <typename Dtype>
Layer<Dtype>& WrappingLayer<Dtype>::inner() {
  if (constrains_weights()) {
    // A pointer that owns nothing: this layer outlives the inner one.
    inner_->blobs()[0] = {shared_ptr<void>(), this->weights()};
  }
  for (size_t i = 0; i < this->blobs_.size(); ++i) {
    inner_->set_param_propagate_down(i, this->param_propagate_down(i));
  }
  return *inner_;
}

template <typename Dtype>
void WrappingLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                   const vector<Blob<Dtype>*>& top) {
  inner().Reshape(InnerBottom(bottom), {top[0]});
}

template <typename Dtype>
void WrappingLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                       const vector<Blob<Dtype>*>& top) {
  Constrain(bottom);
  inner().Forward(InnerBottom(bottom), {top[0]});
}

template <typename Dtype>
void WrappingLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                        const vector<bool>& propagate_down,
                                        const vector<Blob<Dtype>*>& bottom) {
  inner().Backward({top[0]}, propagate_down, InnerBottom(bottom));
}

template <typename Dtype>
LayerParameter NormalizedInnerProductLayer<Dtype>::InnerParameter() const {
  const InnerProductParameter& param = this->layer_param_.inner_product_param();
  REFUSE_IF(param.transpose())
      << "normalize needs a row of weights for each output. Remove transpose.";
  LayerParameter inner;
  inner.set_type("InnerProduct");
  *inner.mutable_inner_product_param() = param;
  return inner;
}

template <typename Dtype>
void ClampedScaleLayer<Dtype>::LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                                          const vector<Blob<Dtype>*>& top) {
  learned_ = bottom.size() == 1;
  WrappingLayer<Dtype>::LayerSetUp(bottom, top);
}

template <typename Dtype>
LayerParameter ClampedScaleLayer<Dtype>::InnerParameter() const {
  LayerParameter inner;
  inner.set_type("Scale");
  *inner.mutable_scale_param() = this->layer_param_.scale_param();
  return inner;
}

template <typename Dtype>
vector<Blob<Dtype>*> ClampedScaleLayer<Dtype>::InnerBottom(
    const vector<Blob<Dtype>*>& bottom) {
  if (learned_) return bottom;
  return {bottom[0], this->Constrained(bottom[1])};
}

template <typename Dtype>
void ClampedScaleLayer<Dtype>::Constrain(const vector<Blob<Dtype>*>& bottom) {
  const ScaleParameter& param = this->layer_param_.scale_param();
  constexpr Dtype kNone = std::numeric_limits<Dtype>::infinity();
  Blob<Dtype>* scale = learned_ ? this->blobs_[0].get() : bottom[1];
  const int dim = scale->num_axes() ? scale->shape(-1) : 1;
  if (scale->count() == 0) return;
  rows::Run(
      scale->count() / dim, dim,
      kernels::ClampRows<Dtype>{
          dim, param.has_min_value() ? param.min_value() : -kNone,
          param.has_max_value() ? param.max_value() : kNone, rows::Data(scale),
          rows::MutableData(this->Constrained(scale))});
}

INSTANTIATE_CLASS(ConstrainedLayer);
INSTANTIATE_CLASS(WrappingLayer);
INSTANTIATE_CLASS(NormalizedInnerProductLayer);
INSTANTIATE_CLASS(ClampedScaleLayer);
REGISTER_LAYER_CLASS(NormalizedInnerProduct);
REGISTER_LAYER_CLASS(ClampedScale);

}  // namespace caffe
