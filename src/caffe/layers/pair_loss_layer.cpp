#include "caffe/layers/pair_loss_layer.hpp"

#include <algorithm>
#include <cmath>

namespace caffe {

template <typename Dtype>
void PairLossLayer<Dtype>::LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                                      const vector<Blob<Dtype>*>& top) {
  LossLayer<Dtype>::LayerSetUp(bottom, top);
  const PairLossParameter& param = this->layer_param_.pair_loss_param();
  triplet_ = param.type() == PairLossParameter::TRIPLET;
  margin_ = triplet_ || param.has_margin() ? param.margin() : 1;
  REFUSE_IF(!(margin_ >= 0 && std::isfinite(margin_)))
      << "margin is " << margin_ << ". Set it to a distance, 0 or more.";
}

template <typename Dtype>
void PairLossLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                   const vector<Blob<Dtype>*>& top) {
  rows::CheckOneLabelEach(bottom);
  top[0]->Reshape(vector<int>());
}

template <typename Dtype>
void PairLossLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                       const vector<Blob<Dtype>*>& top) {
  shape_.clear();
  const rows::Gathered<int> classes = rows::GatherClasses(
      *bottom[1],
      rows::CheckedLabels(this->layer_param_, *bottom[1], rows::kMostClasses));
  const int size = classes.values.size(), dim = bottom[0]->count(1);
  constexpr int kMostRows = 1 << 14;
  REFUSE_IF(size > kMostRows || int64_t{size} * dim > INT_MAX)
      << "A batch of " << size << " rows of " << dim << " values is too large "
      << "to compare in pairs. Use at most " << kMostRows << " rows over all "
      << "ranks; iter_size mines each part alone.";
  classes_.Assign(classes.values);
  ranks_ = classes.starts.size();
  first_row_ = ranks_ > 1 ? classes.starts[this->step().rank] : 0;
  if (ranks_ > 1) {
    all_features_.Assign(
        rows::Gathered<Dtype>(bottom[0]->cpu_data(), bottom[0]->count())
            .values);
    REFUSE_IF(all_features_.size() != size_t(size) * dim)
        << "The ranks' features differ in size. Give all ranks the same net.";
  }

  const Dtype* x = features(bottom[0]);
  rows::Multiply(false, true, size, size, dim, x, x,
                 matrix_.Resize(size * size).mutable_data());
  rows::Run(size, 4 * size,
            kernels::MinePairs<Dtype>{
                triplet_, margin_, size, dim, classes_.data(), x,
                matrix_.data(), slopes_.Resize(size * size).mutable_data(),
                terms_.Resize(size).mutable_data()});
  kernels::PairTerms<double> sum{};
  std::for_each_n(terms_.host(), size, [&](const auto& terms) {
    sum = {sum.pull + terms.pull, sum.push + terms.push,
           sum.pulls + terms.pulls, sum.pushes + terms.pushes};
  });
  pulls_ = std::max(1, sum.pulls);
  pushes_ = triplet_ ? pulls_ : std::max(1, sum.pushes);
  top[0]->mutable_cpu_data()[0] = sum.pull / pulls_ + sum.push / pushes_;
  shape_ = bottom[0]->shape();
}

template <typename Dtype>
void PairLossLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                        const vector<bool>& propagate_down,
                                        const vector<Blob<Dtype>*>& bottom) {
  if (!propagate_down[0]) return;
  rows::CheckForwardRan(shape_, *bottom[0]);
  const int size = classes_.size(), own = shape_[0];
  // A rank has the whole gradient of its rows, and the solver takes the mean.
  const double weight = double{top[0]->cpu_diff()[0]} * ranks_;
  rows::Run(own, size,
            kernels::WeighPairs<Dtype>{size, first_row_, Dtype(weight / pulls_),
                                       Dtype(weight / pushes_), slopes_.data(),
                                       matrix_.mutable_data()});
  rows::Multiply(false, false, own, bottom[0]->count(1), size, matrix_.data(),
                 features(bottom[0]), rows::MutableDiff(bottom[0]));
}

INSTANTIATE_CLASS(PairLossLayer);
REGISTER_LAYER_CLASS(PairLoss);

}  // namespace caffe
