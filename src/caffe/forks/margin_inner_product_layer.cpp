#include "caffe/forks/margin_inner_product_layer.hpp"

#include <algorithm>
#include <cmath>

namespace caffe {

template <typename Dtype>
double MarginInnerProductLayer<Dtype>::Lambda() const {
  const double t = 1.0 + param().iteration() + this->step().iteration;
  return std::max<double>(
      param().base() * std::pow(1 + param().gamma() * t, -param().power()),
      param().lambda_min());
}

template <typename Dtype>
LayerParameter MarginInnerProductLayer<Dtype>::InnerParameter() const {
  LayerParameter inner;
  inner.set_type("InnerProduct");
  InnerProductParameter* product = inner.mutable_inner_product_param();
  product->set_num_output(param().num_output());
  product->set_axis(param().axis());
  product->set_bias_term(false);
  *product->mutable_weight_filler() = param().weight_filler();
  return inner;
}

template <typename Dtype>
void MarginInnerProductLayer<Dtype>::LayerSetUp(
    const vector<Blob<Dtype>*>& bottom, const vector<Blob<Dtype>*>& top) {
  REFUSE_IF(!(param().gamma() >= 0))
      << "gamma is " << param().gamma() << ". Set it to 0 or more.";
  REFUSE_IF(!(param().lambda_min() >= 0 && std::isfinite(Lambda())))
      << "lambda starts at " << Lambda() << ", and lambda_min is "
      << param().lambda_min()
      << ". Set base, iteration and lambda_min to 0 or more.";
  forks::FeatureSize(bottom, param().axis(), param().num_output());
  WrappingLayer<Dtype>::LayerSetUp(bottom, top);
}

template <typename Dtype>
void MarginInnerProductLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                             const vector<Blob<Dtype>*>& top) {
  forks::FeatureSize(bottom, param().axis(), param().num_output());
  WrappingLayer<Dtype>::Reshape(bottom, top);
  if (top.size() > 1) top[1]->Reshape({1});
}

template <typename Dtype>
void MarginInnerProductLayer<Dtype>::Forward_cpu(
    const vector<Blob<Dtype>*>& bottom, const vector<Blob<Dtype>*>& top) {
  seen_.clear();
  labels_ =
      rows::CheckedLabels(this->layer_param_, *bottom[1], param().num_output());
  WrappingLayer<Dtype>::Forward_cpu(bottom, top);
  const auto in = forks::Labelled(bottom, labels_, this->weights());
  const int size = bottom[1]->count();
  rows::Run(size, in.dim,
            kernels::SphereMargin<Dtype>{in, param().type() + 1, Lambda(),
                                         rows::MutableData(top[0]),
                                         shares_.Resize(size).mutable_data()});
  if (top.size() > 1) top[1]->mutable_cpu_data()[0] = Lambda();
  seen_ = bottom[0]->shape();
}

template <typename Dtype>
void MarginInnerProductLayer<Dtype>::Backward_cpu(
    const vector<Blob<Dtype>*>& top, const vector<bool>& propagate_down,
    const vector<Blob<Dtype>*>& bottom) {
  rows::CheckForwardRan(seen_, *bottom[0]);
  WrappingLayer<Dtype>::Backward_cpu(top, propagate_down, bottom);
  if (!propagate_down[0]) return;
  const auto in = forks::Labelled(bottom, labels_, this->weights());
  rows::Run(shares_.size(), in.dim,
            kernels::SphereDiffs<Dtype>{in, shares_.data(), rows::Diff(top[0]),
                                        rows::MutableDiff(bottom[0])});
}

INSTANTIATE_CLASS(MarginInnerProductLayer);
REGISTER_LAYER_CLASS(MarginInnerProduct);

}  // namespace caffe
