#include "caffe/layers/normalize_layer.hpp"

#include <cmath>

namespace caffe {

template <typename Dtype>
void NormalizeLayer<Dtype>::LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                                       const vector<Blob<Dtype>*>& top) {
  const NormalizeParameter& param = this->layer_param_.normalize_param();
  l1_ = param.normalize_type() == "L1";
  REFUSE_IF(!l1_ && param.normalize_type() != "L2")
      << "normalize_type is \"" << param.normalize_type()
      << "\". Set it to \"L2\" or \"L1\".";
  eps_ = l1_ && !param.has_eps() ? 1e-6f : param.eps();
  REFUSE_IF(!(eps_ >= 0 && std::isfinite(eps_)))
      << "eps is " << eps_ << ". Set it to a small number, 0 or more.";
  REFUSE_IF(!std::isnormal(param.coeff()))
      << "coeff is " << param.coeff() << ". Set it to the length wanted.";
}

template <typename Dtype>
void NormalizeLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                    const vector<Blob<Dtype>*>& top) {
  const Blob<Dtype>& x = *bottom[0];
  REFUSE_IF(x.num_axes() < 2 || x.count() == 0)
      << "The bottom has shape " << x.shape_string()
      << ". It needs a row of values for each sample.";
  const int end =
      this->layer_param_.normalize_param().per_sample() ? x.num_axes() : 2;
  vectors_ = {x.count(1, end), x.count(end)};
  norms_.Resize(x.count() / vectors_.dim);
  top[0]->ReshapeLike(x);
  if (top.size() > 1) {
    vector<int> shape = x.shape();
    std::fill(shape.begin() + 1, shape.begin() + end, 1);
    top[1]->Reshape(shape);
  }
}

template <typename Dtype>
void NormalizeLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                        const vector<Blob<Dtype>*>& top) {
  rows::Run(
      norms_.size(), vectors_.dim,
      kernels::NormalizeRows<Dtype>{
          vectors_, l1_, eps_, this->layer_param_.normalize_param().coeff(),
          rows::Data(bottom[0]), rows::MutableData(top[0]),
          norms_.mutable_data()});
  if (top.size() > 1) {
    caffe_copy(top[1]->count(), norms_.data(), rows::MutableData(top[1]));
  }
}

template <typename Dtype>
void NormalizeLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                         const vector<bool>& propagate_down,
                                         const vector<Blob<Dtype>*>& bottom) {
  if (!propagate_down[0]) return;
  const NormalizeParameter& param = this->layer_param_.normalize_param();
  const bool from_norms = top.size() > 1 && param.bp_norm();
  rows::Run(norms_.size(), vectors_.dim,
            kernels::NormalizeDiffs<Dtype>{
                vectors_, l1_, !param.fix_gradient(), param.coeff(),
                rows::Data(bottom[0]), norms_.data(), rows::Diff(top[0]),
                from_norms ? rows::Diff(top[1]) : nullptr,
                rows::MutableDiff(bottom[0])});
}

INSTANTIATE_CLASS(NormalizeLayer);
REGISTER_LAYER_CLASS(Normalize);

}  // namespace caffe
