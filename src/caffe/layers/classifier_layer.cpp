#include "caffe/layers/classifier_layer.hpp"

#include <algorithm>
#include <cmath>

#include "caffe/filler.hpp"

namespace caffe {

template <typename Dtype>
vector<int> ClassifierLayer<Dtype>::BlobShape(int blob) const {
  return blob ? vector<int>{classes()} : vector<int>{classes(), dim_};
}

template <typename Dtype>
void ClassifierLayer<Dtype>::CheckWiring(int bottoms, int tops) const {
  REFUSE_IF(param().summary() && this->phase_ == TRAIN)
      << "A summary has no gradient. Give this layer include { phase: TEST }, "
      << "and train with another of the same name.";
  REFUSE_IF(bottoms < 2 && (tops > 1 || sampling() || param().summary()))
      << "It needs the labels as its second bottom.";
  if (!sampling()) return;
  REFUSE_IF(tops < 2) << "With sampled_classes it needs a second top, for the "
                         "labels renumbered "
                      << "to match its scores. Give that to the loss.";
  const LossParameter& loss = this->layer_param_.loss_param();
  REFUSE_IF(loss.has_ignore_label() && loss.ignore_label() >= 0 &&
            loss.ignore_label() < classes())
      << "ignore_label is " << loss.ignore_label() << ", which a renumbered "
      << "label could equal. Use one that is not a class, such as -1.";
}

template <typename Dtype>
void ClassifierLayer<Dtype>::LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                                        const vector<Blob<Dtype>*>& top) {
  CheckWiring(bottom.size(), top.size());
  rows::CheckOneLabelEach(bottom);
  dim_ = bottom[0]->count(1);
  const uint32_t most = std::min(rows::kMostClasses, INT_MAX / dim_);
  REFUSE_IF(param().num_output() < 1 || param().num_output() > most)
      << "num_output is " << param().num_output()
      << ". Set it to the number of "
      << "classes: 1 to " << most << " for features of " << dim_ << " values.";
  const int blobs = 1 + param().bias_term();
  if (this->blobs_.empty()) {
    for (int i = 0; i < blobs; ++i) {
      this->blobs_.emplace_back(new Blob<Dtype>(BlobShape(i)));
    }
    FillerParameter filler = param().weight_filler();
    if (!param().has_weight_filler()) filler.set_type("xavier");
    shared_ptr<Filler<Dtype>>(GetFiller<Dtype>(filler))
        ->Fill(this->blobs_[0].get());
  }
  this->param_propagate_down_.resize(blobs, true);
  picked_.resize(blobs);
  gradients_.resize(blobs);
  columns_ = classes();
  if (sampling()) {
    columns_ = std::min(param().sampled_classes(), param().num_output());
    stage_.SetUp();
  }
}

template <typename Dtype>
void ClassifierLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                     const vector<Blob<Dtype>*>& top) {
  rows::CheckOneLabelEach(bottom);
  REFUSE_IF(bottom[0]->count(1) != dim_)
      << "A feature had " << dim_ << " values, and now has "
      << bottom[0]->count(1) << ". Only the batch may change size.";
  REFUSE_IF(this->blobs_.size() != picked_.size())
      << "It has " << this->blobs_.size()
      << " blobs. Give the weights and, with "
      << "bias_term, the bias.";
  for (size_t i = 0; i < picked_.size(); ++i) {
    REFUSE_IF(this->blobs_[i]->shape() != BlobShape(i))
        << "Blob " << i << " has shape " << this->blobs_[i]->shape_string()
        << ", but there are " << classes() << " classes and a feature has "
        << dim_ << " values. Check num_output.";
  }
  if (!param().summary()) return ReshapeTops(bottom, top);
  for (Blob<Dtype>* scalar : top) scalar->Reshape(vector<int>());
}

template <typename Dtype>
void ClassifierLayer<Dtype>::ReshapeTops(const vector<Blob<Dtype>*>& bottom,
                                         const vector<Blob<Dtype>*>& top) {
  const int size = bottom[0]->shape(0);
  constexpr int64_t kMostScores = 1 << 28;
  REFUSE_IF(int64_t{size} * columns_ > kMostScores)
      << size << " rows of " << columns_ << " scores are more than "
      << kMostScores << ". Use a smaller batch, or set "
      << (this->phase_ == TRAIN ? "fewer sampled_classes." : "summary: true.");
  top[0]->Reshape({size, columns_});
  if (top.size() > 1) top[1]->ReshapeLike(*bottom[1]);
  if (top.size() > 2) top[2]->Reshape({columns_});
}

template <typename Dtype>
void ClassifierLayer<Dtype>::Sample(const vector<int>& batch_classes) {
  const int wanted = std::min(param().sampled_classes(), param().num_output());
  sample_.Clear();
  sample_.Reserve(wanted + batch_classes.size());
  // With room for all, each class keeps its own column.
  for (int i = 0; wanted == classes() && i < wanted; ++i) sample_.Add(i);
  for (const int label : batch_classes) {
    if (label >= 0) sample_.Add(label);
  }
  // The passes of a step draw alike, so that it updates hardly more rows.
  const uint64_t key = Random(RandomKey(this->step().seed, "sampled classes"),
                              this->step().iteration);
  for (uint64_t draw = 0; sample_.size() < wanted; ++draw) {
    sample_.Add(RandomBelow(Random(key, draw), classes()));
  }
  sample_classes_.Assign(sample_.labels());
  columns_ = sample_.size();
}

template <typename Dtype>
const Dtype* ClassifierLayer<Dtype>::Rows(int blob, int first) {
  if (sampling()) return picked_[blob].data();
  const Blob<Dtype>* table = this->blobs_[blob].get();
  return rows::Data(table) + first * table->count(1);
}

template <typename Dtype>
void ClassifierLayer<Dtype>::Score(const Blob<Dtype>* features, int first,
                                   int count, Dtype* scores) {
  Dtype* inverse_norms = param().unit_rows()
                             ? inverse_norms_.Resize(count).mutable_data()
                             : nullptr;
  for (size_t i = 0; sampling() && i < picked_.size(); ++i) {
    const Blob<Dtype>* table = this->blobs_[i].get();
    const int dim = table->count(1);
    rows::Run(
        count, dim,
        kernels::PickRows<Dtype>{dim, rows::Data(table), sample_classes_.data(),
                                 picked_[i].Resize(count * dim).mutable_data(),
                                 i ? nullptr : inverse_norms});
  }
  if (!sampling() && inverse_norms) {
    rows::Run(count, dim_,
              kernels::PickRows<Dtype>{dim_, Rows(0, first), nullptr, nullptr,
                                       inverse_norms});
  }
  const int size = features->shape(0);
  rows::Multiply(false, true, size, count, dim_, rows::Data(features),
                 Rows(0, first), scores);
  rows::Run(size, count,
            kernels::MapColumns<Dtype>{
                count, scores, inverse_norms,
                param().bias_term() ? Rows(1, first) : nullptr, scores});
}

template <typename Dtype>
void ClassifierLayer<Dtype>::WriteColumns(const Blob<Dtype>& labels,
                                          kernels::LabelSet set,
                                          const vector<Blob<Dtype>*>& top) {
  if (top.size() < 2) return;
  std::transform(labels.cpu_data(), labels.cpu_data() + labels.count(),
                 top[1]->mutable_cpu_data(), [&](Dtype label) -> Dtype {
                   const int own = set.ClassOf(label);
                   return sampling() && own >= 0 ? sample_.Add(own) : label;
                 });
  if (top.size() < 3) return;
  Dtype* classes = top[2]->mutable_cpu_data();
  for (int j = 0; j < columns_; ++j) {
    classes[j] = sampling() ? sample_.labels()[j] : j;
  }
}

template <typename Dtype>
void ClassifierLayer<Dtype>::Summarize(const vector<Blob<Dtype>*>& bottom,
                                       kernels::LabelSet set,
                                       const vector<Blob<Dtype>*>& top) {
  constexpr int kBlock = 4096;
  const int size = bottom[0]->shape(0);
  for (int first = 0; first < classes(); first += kBlock) {
    const int count = std::min(kBlock, classes() - first);
    Score(bottom[0], first, count,
          scratch_.Resize(size_t(size) * count).mutable_data());
    rows::Run(size, count,
              kernels::RankTargets<Dtype>{
                  set, first, count, rows::Data(bottom[1]), scratch_.data(),
                  standings_.Resize(size).mutable_data()});
  }
  double loss = 0, right = 0, valid = 0;
  for (int i = 0; i < size; ++i) {
    if (set.ClassOf(bottom[1]->cpu_data()[i]) < 0) continue;
    const auto [target, rival, rest] = standings_.host()[i];
    const double behind = double{rival} - target, most = std::max(0.0, behind);
    loss += most + std::log(std::exp(-most) + rest * std::exp(behind - most));
    right += behind < 0;  // A tie is wrong, as it is for Accuracy.
    valid += 1;
  }
  top[0]->mutable_cpu_data()[0] = loss / std::max(1.0, valid);
  if (top.size() > 1)
    top[1]->mutable_cpu_data()[0] = right / std::max(1.0, valid);
}

template <typename Dtype>
void ClassifierLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                         const vector<Blob<Dtype>*>& top) {
  forward_shape_.clear();
  kernels::LabelSet set{};
  if (bottom.size() > 1) {
    set = rows::CheckedLabels(this->layer_param_, *bottom[1], classes());
  }
  if (param().summary()) return Summarize(bottom, set, top);
  if (sampling()) {
    Sample(rows::GatherClasses(*bottom[1], set).values);
    ReshapeTops(bottom, top);
  }
  if (bottom.size() > 1) WriteColumns(*bottom[1], set, top);
  Score(bottom[0], 0, columns_, rows::MutableData(top[0]));
  forward_shape_ = bottom[0]->shape();
}

template <typename Dtype>
void ClassifierLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                          const vector<bool>& propagate_down,
                                          const vector<Blob<Dtype>*>& bottom) {
  REFUSE_IF(param().summary()) << "A summary has no gradient.";
  rows::CheckForwardRan(forward_shape_, *bottom[0]);
  const int size = bottom[0]->shape(0);
  const Dtype* dz = rows::Diff(top[0]);
  // The net leaves param_propagate_down off for the blobs of a state.
  const auto learns = [&](int i) {
    return sampling() || this->param_propagate_down(i);
  };
  if (param().bias_term() && learns(1)) {
    if (ones_.size() != size_t(size)) ones_.Assign(vector<Dtype>(size, 1));
    rows::Multiply(false, false, 1, columns_, size, ones_.data(), dz,
                   gradients_[1].Resize(columns_).mutable_data());
  }
  if (param().unit_rows()) {
    rows::Run(size, columns_,
              kernels::MapColumns<Dtype>{
                  columns_, dz, inverse_norms_.data(), nullptr,
                  scratch_.Resize(size * columns_).mutable_data()});
    dz = scratch_.data();
  }
  if (propagate_down[0]) {
    rows::Multiply(false, false, size, dim_, columns_, dz, Rows(0),
                   rows::MutableDiff(bottom[0]));
  }
  if (learns(0)) {
    Dtype* gradient = gradients_[0].Resize(columns_ * dim_).mutable_data();
    rows::Multiply(true, false, columns_, dim_, size, dz, rows::Data(bottom[0]),
                   gradient);
    if (param().unit_rows()) {
      rows::Run(columns_, dim_,
                kernels::ProjectRows<Dtype>{dim_, Rows(0),
                                            inverse_norms_.data(), gradient});
    }
  }
  if (sampling()) return stage_.Add(sample_.labels(), &gradients_);
  for (size_t i = 0; i < gradients_.size(); ++i) {
    if (!learns(i)) continue;
    Blob<Dtype>* table = this->blobs_[i].get();
    rows::Run(
        columns_, table->count(1),
        kernels::AddRows<Dtype>{table->count(1), columns_, gradients_[i].data(),
                                nullptr, rows::MutableDiff(table)});
  }
}

INSTANTIATE_CLASS(ClassifierLayer);
REGISTER_LAYER_CLASS(Classifier);

}  // namespace caffe
