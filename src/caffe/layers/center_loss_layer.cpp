#include "caffe/layers/center_loss_layer.hpp"

#include <algorithm>
#include <limits>

#include "caffe/filler.hpp"
#include "caffe/layers/labels.hpp"
#include "caffe/replicas.hpp"

namespace caffe {

template <typename Dtype>
void CenterLossLayer<Dtype>::LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                                        const vector<Blob<Dtype>*>& top) {
  LayerParameter& layer = this->layer_param_;
  const CenterLossParameter& param = layer.center_loss_param();
  settings_ = CenterLossSettings::From(layer);
  LOG_IF(INFO, Caffe::root_solver() && !settings_.translation.empty())
      << layer.name() << ": " << settings_.translation;
  if (layer.loss_weight_size() == 0) {
    layer.add_loss_weight(settings_.loss_weight);
  }
  if (layer.loss_weight_size() < top.size()) layer.add_loss_weight(0);

  const int classes = settings_.classes;
  FindRows(*bottom[0], *bottom[1]);
  constexpr int64_t kExact = int64_t{1} << std::numeric_limits<Dtype>::digits;
  REFUSE_IF(classes > kExact)
      << "num_output is " << classes << ", but Caffe's labels are floats, which"
      << " are exact only up to " << kExact << ". Use fewer classes.";
  REFUSE_IF(dim_ == 0 || int64_t{classes} * dim_ > INT_MAX)
      << classes << " centers of " << dim_ << " values do not make a blob, "
      << "which holds 1 to 2^31 - 1 values. Use a feature of 1 to "
      << INT_MAX / classes << " values, or fewer classes.";

  if (this->blobs_.empty()) {
    this->blobs_.emplace_back(new Blob<Dtype>({classes, dim_}));
    // New memory reads as zeros, and a test net's own table is never touched.
    const FillerParameter& filler = param.center_filler();
    if (filler.type() != "constant" || filler.value() != 0) {
      shared_ptr<Filler<Dtype>>(GetFiller<Dtype>(filler))
          ->Fill(this->blobs_[0].get());
    }
  }
  const LossParameter& loss = layer.loss_param();
  rule_ = {{classes, loss.has_ignore_label(), loss.ignore_label()},
           static_cast<Dtype>(settings_.alpha),
           param.margin(),
           param.init() == CenterLossParameter::FIRST_BATCH,
           settings_.distance};
  stage_.emplace(dim_);
  cpu_.emplace(rule_);
  gpu_.reset();
}

template <typename Dtype>
void CenterLossLayer<Dtype>::FindRows(const Blob<Dtype>& features,
                                      const Blob<Dtype>& labels) {
  int axis = this->layer_param_.center_loss_param().axis();
  REFUSE_IF(axis < -features.num_axes() || axis >= features.num_axes())
      << "axis is " << axis << ", but the features have shape "
      << features.shape_string() << ". Set axis to where a feature starts.";
  axis = features.CanonicalAxisIndex(axis);
  const int outer = features.count(0, axis);
  const int inner = labels.count() == outer ? 1 : features.count(axis + 1);
  REFUSE_IF(labels.count() != outer * inner)
      << "Features of shape " << features.shape_string() << " with axis "
      << axis << " need " << outer << " labels"
      << (inner > 1 ? ", or " + std::to_string(outer * inner) +
                          " for one at each position"
                    : "")
      << ", but the labels have shape " << labels.shape_string()
      << ". Check axis, and that the features are the first bottom.";
  const int dim = inner == 1 ? features.count(axis) : features.shape(axis);
  if (outer != outer_ || inner != inner_ || dim != dim_) forward_mode_.reset();
  outer_ = outer;
  inner_ = inner;
  dim_ = dim;
}

template <typename Dtype>
void CenterLossLayer<Dtype>::CheckCenters() const {
  REFUSE_IF(this->blobs_.size() != 1)
      << "It has " << this->blobs_.size() << " blobs. Give one: the centers.";
  const vector<int>& shape = this->blobs_[0]->shape();
  REFUSE_IF(shape.size() != 2 || shape[0] != settings_.classes ||
            shape[1] != dim_ || dim_ != stage_->dim())
      << "The centers have shape " << this->blobs_[0]->shape_string()
      << ", but there are " << settings_.classes << " classes and a feature "
      << "has " << dim_ << " values. Only the batch may change size.";
}

template <typename Dtype>
void CenterLossLayer<Dtype>::CheckWeights(const Blob<Dtype>& weights,
                                          const Blob<Dtype>& labels) const {
  for (int row = 0; row < weights.count(); ++row) {
    const Dtype weight = weights.cpu_data()[row];
    const int label = rule_.labels.ClassOf(labels.cpu_data()[row]);
    REFUSE_IF(label != kernels::kIgnored && !kernels::IsRowWeight(weight))
        << "Row " << row << " has the weight " << weight
        << ". A weight must be finite, and 0 or more.";
  }
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                     const vector<Blob<Dtype>*>& top) {
  FindRows(*bottom[0], *bottom[1]);
  REFUSE_IF(bottom.size() > 2 && bottom[2]->count() != bottom[1]->count())
      << "The labels have shape " << bottom[1]->shape_string()
      << " and the weights " << bottom[2]->shape_string()
      << ". Give one weight for each label.";
  CheckCenters();
  for (Blob<Dtype>* scalar : top) scalar->Reshape(vector<int>());
}

template <typename Dtype>
Dtype CenterLossLayer<Dtype>::Normalizer(int valid_rows) const {
  switch (settings_.normalization) {
    case LossParameter::NONE:
      return 1;
    case LossParameter::BATCH_SIZE:
      return std::max(1, outer_);
    case LossParameter::VALID:
      if (rule_.labels.has_ignored) return Replicas::Normalizer(valid_rows);
      [[fallthrough]];
    default:
      return std::max(1, outer_ * inner_);
  }
}

template <typename Dtype>
void CenterLossLayer<Dtype>::CheckBatch(
    const kernels::Totals& totals, const vector<Blob<Dtype>*>& bottom) const {
  if (totals.bad) {
    CheckLabels(*bottom[1], settings_.classes, rule_.labels.has_ignored,
                rule_.labels.ignored);
    if (bottom.size() > 2) CheckWeights(*bottom[2], *bottom[1]);
  }
  if (!std::isfinite(totals.twice_loss)) {
    throw Diverged("The distance from a feature to its center is " +
                   std::to_string(std::abs(totals.twice_loss)));
  }
}

template <typename Dtype>
void CenterLossLayer<Dtype>::WriteTops(const kernels::Totals& totals,
                                       const vector<Blob<Dtype>*>& top) const {
  top[0]->mutable_cpu_data()[0] = totals.twice_loss / (2 * normalizer_);
  if (top.size() > 1) top[1]->mutable_cpu_data()[0] = totals.pull;
}

template <typename Dtype>
void CenterLossLayer<Dtype>::FinishForward(const kernels::Totals& totals,
                                           const vector<Blob<Dtype>*>& bottom,
                                           const vector<Blob<Dtype>*>& top) {
  CheckBatch(totals, bottom);
  normalizer_ = Normalizer(totals.valid);
  WriteTops(totals, top);
  forward_mode_ = Caffe::mode();
}

template <typename Dtype>
bool CenterLossLayer<Dtype>::StartBackward(const vector<bool>& propagate_down,
                                           const vector<Blob<Dtype>*>& bottom) {
  REFUSE_IF(propagate_down[1])
      << "It cannot backpropagate to labels. Give the layer "
      << "`propagate_down: true propagate_down: false`.";
  REFUSE_IF(bottom.size() > 2 && propagate_down[2])
      << "It cannot backpropagate to the rows' weights. Give the layer "
      << "`propagate_down: [true, false, false]`.";
  Reshape(bottom, {});
  REFUSE_IF(forward_mode_ != Caffe::mode())
      << "Backward needs a Forward that succeeded on this batch and device. "
      << "Run forward first.";
  return outer_ * inner_ > 0 && (propagate_down[0] || learning());
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                         const vector<Blob<Dtype>*>& top) {
  forward_mode_.reset();
  kernels::Totals totals{};
  if (outer_ * inner_ > 0) {
    totals = cpu_->Forward(
        {bottom[0]->cpu_data(), bottom[1]->cpu_data(), outer_, dim_, inner_,
         bottom.size() > 2 ? bottom[2]->cpu_data() : nullptr},
        this->blobs_[0]->cpu_data());
  }
  FinishForward(totals, bottom, top);
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                          const vector<bool>& propagate_down,
                                          const vector<Blob<Dtype>*>& bottom) {
  if (!StartBackward(propagate_down, bottom)) return;
  const kernels::Batch<Dtype> batch{bottom[0]->cpu_data(), nullptr, outer_,
                                    dim_, inner_};
  const Dtype scale = top[0]->cpu_diff()[0] / normalizer_;
  Dtype* gradient = propagate_down[0] ? bottom[0]->mutable_cpu_diff() : nullptr;
  CollectStage();
  cpu_->Backward(batch, this->blobs_[0]->cpu_data(), scale, gradient,
                 learning() ? &*stage_ : nullptr);
}

template <typename Dtype>
void CenterLossLayer<Dtype>::CollectStage() {
#ifndef CPU_ONLY
  if (gpu_ && gpu_->has_stage()) gpu_->MoveStage(&*stage_);
#endif
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Clear() {
  stage_->Clear();
  if (gpu_) gpu_->ClearStage();
  merged_ = false;
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Check() {
  if (!staged()) return;
  const ErrorScope scope(this->layer_param_);
  CheckCenters();
  REFUSE_IF(Caffe::solver_count() > 1 && !merged_)
      << "There are " << Caffe::solver_count() << " solvers, whose centers "
      << "would drift apart. Join them with caffe.mpi or caffe.NCCL.";
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Commit() {
  if (!staged()) return Clear();
  if (Caffe::mode() == Caffe::CPU || !gpu_) {
    CollectStage();
    cpu_->Commit(&*stage_, this->blobs_[0]->mutable_cpu_data());
  } else {
#ifndef CPU_ONLY
    if (stage_->size() == 0) {
      gpu_->Commit(this->blobs_[0]->mutable_gpu_data());
    } else {
      CollectStage();
      gpu_->Commit(*stage_, this->blobs_[0]->mutable_gpu_data());
    }
#endif
  }
  Clear();
}

template <typename Dtype>
string CenterLossLayer<Dtype>::Export() {
  CollectStage();
  return stage_->Export();
}

template <typename Dtype>
void CenterLossLayer<Dtype>::Merge(const vector<string>& stages) {
  Clear();
  for (const string& stage : stages) stage_->Import(stage, settings_.classes);
  merged_ = true;
}

#ifdef CPU_ONLY
STUB_GPU(CenterLossLayer);
#endif

INSTANTIATE_CLASS(CenterLossLayer);
REGISTER_LAYER_CLASS(CenterLoss);

}  // namespace caffe
