#include "caffe/layers/sampled_rows.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "caffe/step_rules.hpp"

namespace caffe {

template <typename Dtype>
void SampledRows<Dtype>::SetUp() {
  const auto& blobs = layer_.blobs();
  sums_.resize(blobs.size());
  received_.resize(blobs.size());
  history_.clear();
  if (!layer_.step().settings) return;

  const string type(layer_.step().settings->type());
  REFUSE_IF(!MethodOf(type))
      << "Sampled classes cannot follow a solver of type " << type
      << ". Use one of Caffe's own, or leave out sampled_classes.";
  method_ = *MethodOf(type);
  for (int copy = 0; copy < 1 + kernels::HasSecondHistory(method_); ++copy) {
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
  if (!std::isfinite(SquaredGradient())) {
    throw Diverged("The gradient of its rows is not finite");
  }
  // These take their memory now, so that Commit cannot run out of it.
  indices_.Assign(classes_.labels());
  indices_.data();
  for (const auto& table : history_) rows::MutableData(table.get());
}

template <typename Dtype>
void SampledRows<Dtype>::Commit() {
  if (classes_.size() == 0 || history_.empty()) return Clear();
  const LayerParameter& layer = layer_.layer_param();
  const int blobs = sums_.size();
  for (int i = 0; i < blobs; ++i) {
    const ParamSpec spec =
        i < layer.param_size() ? layer.param(i) : ParamSpec();
    auto rule = RuleOf<Dtype>(method_, layer_.step(), spec.lr_mult(),
                              spec.decay_mult());
    rule.gradient_scale *= layer_.step().clip / std::max(1, merged_ranks_);
    rows::Run(
        classes_.size(), dim(i),
        kernels::UpdateRows<Dtype>{
            rule, dim(i), indices_.data(), sums_[i].data(),
            rows::MutableData(layer_.blobs()[i].get()),
            rows::MutableData(history_[i].get()),
            rows::MutableData(history_[history_.size() - blobs + i].get())});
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
