#include "caffe/layers/sampled_rows.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

namespace caffe {

template <typename Dtype>
void SampledRows<Dtype>::SetUp() {
  using kernels::Method;
  const auto& blobs = layer_.blobs();
  sums_.resize(blobs.size());
  received_.resize(blobs.size());
  history_.clear();
  if (!layer_.step().settings) return;

  const string type(layer_.step().settings->type());
  const std::map<string, Method> methods{
      {"SGD", Method::kSgd},           {"Nesterov", Method::kNesterov},
      {"AdaGrad", Method::kAdaGrad},   {"RMSProp", Method::kRmsProp},
      {"AdaDelta", Method::kAdaDelta}, {"Adam", Method::kAdam}};
  REFUSE_IF(!methods.count(type))
      << "Sampled classes cannot follow a solver of type " << type
      << ". Use one of Caffe's own, or leave out sampled_classes.";
  method_ = methods.at(type);
  const bool two = method_ == Method::kAdaDelta || method_ == Method::kAdam;
  for (int copy = 0; copy < 1 + two; ++copy) {
    for (const auto& blob : blobs) {
      history_.emplace_back(new Blob<Dtype>(blob->shape()));
    }
  }
}

template <typename Dtype>
void SampledRows<Dtype>::Add(const vector<int>& classes,
                             vector<rows::Array<Dtype>>* gradients) {
  const int used = classes_.size();
  classes_.Reserve(used + classes.size());
  int* slots = indices_.Resize(classes.size()).mutable_host();
  for (const int label : classes) *slots++ = classes_.Add(label);
  if (used == 0) return sums_.swap(*gradients);
  for (size_t i = 0; i < sums_.size(); ++i) {
    sums_[i].Resize(size_t(classes_.size()) * dim(i));
    rows::Run(
        classes.size(), dim(i),
        kernels::AddRows<Dtype>{dim(i), used, (*gradients)[i].data(),
                                indices_.data(), sums_[i].mutable_data()});
  }
}

template <typename Dtype>
void SampledRows<Dtype>::Clear() {
  classes_.Clear();
  merged_ranks_ = 0;
}

template <typename Dtype>
double SampledRows<Dtype>::SquaredGradient() {
  const int size = classes_.size();
  double sum = 0;
  for (size_t i = 0; i < sums_.size(); ++i) {
    rows::Run(size, dim(i),
              kernels::SquareRows<Dtype>{dim(i), sums_[i].data(),
                                         squares_.Resize(size).mutable_data()});
    sum = std::accumulate(squares_.host(), squares_.host() + size, sum);
  }
  return sum / std::pow(std::max(1, merged_ranks_), 2);
}

template <typename Dtype>
void SampledRows<Dtype>::Check() {
  if (classes_.size() == 0 || history_.empty()) return;
  const ErrorScope scope(layer_.layer_param());
  REFUSE_IF(layer_.step().ranks > 1 && !merged_ranks_)
      << "There are " << layer_.step().ranks << " solvers, whose classifiers "
      << "would drift apart. Join them with caffe.mpi or caffe.NCCL.";
  for (size_t i = 0; i < sums_.size(); ++i) {
    REFUSE_IF(layer_.blobs()[i]->shape() != history_[i]->shape())
        << "Blob " << i << " now has shape "
        << layer_.blobs()[i]->shape_string() << ". It must keep "
        << history_[i]->shape_string() << ".";
  }
  REFUSE_IF(!std::isfinite(SquaredGradient()))
      << "The gradient of its rows is not finite: training has diverged. This "
      << "step changed nothing. Lower base_lr, and check the input for NaN.";
}

template <typename Dtype>
kernels::UpdateRows<Dtype> SampledRows<Dtype>::Rule(int blob) const {
  using kernels::Method;
  const Step& step = layer_.step();
  const SolverParameter& solver = *step.settings;
  const LayerParameter& layer = layer_.layer_param();
  const ParamSpec spec =
      blob < layer.param_size() ? layer.param(blob) : ParamSpec();
  kernels::UpdateRows<Dtype> rule{};
  rule.method = method_;
  rule.rate = step.rate * spec.lr_mult();
  rule.momentum = step.momentum;
  rule.keep = method_ == Method::kAdam      ? solver.momentum2()
              : method_ == Method::kRmsProp ? solver.rms_decay()
                                            : step.momentum;
  if (method_ == Method::kAdam) {
    const int t = step.iteration + 1;
    rule.rate *= std::sqrt(1 - std::pow(rule.keep, t)) /
                 (1 - std::pow(rule.momentum, t));
  }
  rule.delta = solver.delta();
  rule.gradient_scale = step.clip / step.passes / std::max(1, merged_ranks_);
  (solver.regularization_type() == "L1" ? rule.l1_decay : rule.l2_decay) =
      step.weight_decay * spec.decay_mult();
  rule.dim = dim(blob);
  return rule;
}

template <typename Dtype>
void SampledRows<Dtype>::Commit() {
  if (classes_.size() == 0 || history_.empty()) return Clear();
  indices_.Assign(classes_.labels());
  const size_t blobs = sums_.size();
  for (size_t i = 0; i < blobs; ++i) {
    kernels::UpdateRows<Dtype> update = Rule(i);
    update.classes = indices_.data();
    update.gradients = sums_[i].data();
    update.table = rows::MutableData(layer_.blobs()[i].get());
    update.history = rows::MutableData(history_[i].get());
    if (history_.size() > blobs) {
      update.second_history = rows::MutableData(history_[blobs + i].get());
    }
    rows::Run(classes_.size(), dim(i), update);
  }
  Clear();
}

// The bytes are the classes, and then each blob's sums.
template <typename Dtype>
string SampledRows<Dtype>::Export() {
  const size_t size = classes_.size();
  string bytes(reinterpret_cast<const char*>(classes_.labels().data()),
               size * sizeof(int));
  for (size_t i = 0; i < sums_.size(); ++i) {
    bytes.append(reinterpret_cast<const char*>(sums_[i].host()),
                 size * dim(i) * sizeof(Dtype));
  }
  return bytes;
}

template <typename Dtype>
void SampledRows<Dtype>::Merge(const vector<string>& stages) {
  Clear();
  size_t record = sizeof(int);
  for (size_t i = 0; i < sums_.size(); ++i) record += dim(i) * sizeof(Dtype);
  const int count = layer_.blobs()[0]->shape(0);
  for (const string& stage : stages) {
    vector<int> classes(stage.size() / record);
    size_t at = 0;
    const auto read = [&](auto* values, size_t size) {
      at += stage.copy(reinterpret_cast<char*>(values), size * sizeof *values,
                       at);
    };
    read(classes.data(), classes.size());
    REFUSE_IF(
        stage.size() % record ||
        std::any_of(classes.begin(), classes.end(),
                    [&](int label) { return label < 0 || label >= count; }))
        << "The ranks' classifiers differ in shape. Give all ranks the same "
           "net.";
    for (size_t i = 0; i < received_.size(); ++i) {
      const size_t size = classes.size() * dim(i);
      read(received_[i].Resize(size).mutable_host(), size);
    }
    Add(classes, &received_);
  }
  merged_ranks_ = stages.size();
}

INSTANTIATE_CLASS(SampledRows);

}  // namespace caffe
