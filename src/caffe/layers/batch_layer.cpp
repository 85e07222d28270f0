#include "caffe/layers/batch_layer.hpp"

#include <algorithm>
#include <type_traits>

#include "caffe/system/threads.hpp"

namespace caffe {

template <typename Dtype>
void BatchLayer<Dtype>::LayerSetUp(const vector<Blob<Dtype>*>&,
                                   const vector<Blob<Dtype>*>&) {
  const BatchParameter& param = this->layer_param_.batch_param();
  const bool training = this->phase_ == TRAIN;
  REFUSE_IF(this->layer_param_.has_transform_param())
      << "It does not read transform_param. Give mean_value, scale and augment "
      << "in batch_param.";
  REFUSE_IF(param.batch_size() < 1 || param.batch_size() > INT_MAX)
      << "batch_size is " << param.batch_size() << ". Give 1 to 2^31 - 1.";
  REFUSE_IF(param.threads() > 256)
      << "threads is " << param.threads() << ". Give at most 256.";
  const uint32_t per_class = training ? param.per_class() : 0;
  REFUSE_IF(per_class && param.batch_size() % per_class)
      << "batch_size is " << param.batch_size()
      << ". Give a multiple of per_class, which is " << per_class << ".";
  rows_ = param.batch_size();

  loader_.reset();
  records_.emplace(param.source());
  if (per_class) {
    sampler_.emplace(records_->LoadLabels(), per_class, param.shuffle());
    REFUSE_IF(sampler_->empty())
        << "per_class needs classes, but every label in '" << param.source()
        << "' is negative.";
  } else {
    sampler_.emplace(records_->size(), training && param.shuffle());
  }

  const vector<int>& shape = records_->shape();
  vector<float> mean(param.mean_value().begin(), param.mean_value().end());
  if (mean.size() <= 1) mean.resize(shape[0], mean.empty() ? 0 : +mean[0]);
  REFUSE_IF(mean.size() != shape[0])
      << "There are " << mean.size() << " mean values and " << shape[0]
      << " channels. Give one for each, or one for all.";
  const auto has = [&](BatchParameter::Augmentation change) {
    return training &&
           std::count(param.augment().begin(), param.augment().end(), change);
  };
  augmenter_ = {shape[0],
                shape[1],
                shape[2],
                mean,
                param.scale(),
                has(BatchParameter::AFFINE),
                has(BatchParameter::COLOUR),
                has(BatchParameter::MIRROR),
                has(BatchParameter::CROP),
                has(BatchParameter::ERASE)};
  REFUSE_IF(augmenter_.changes() && shape[1] * shape[2] == 1)
      << "The records of '" << param.source()
      << "' are vectors, and augment is for images. Leave it out.";
}

template <typename Dtype>
void BatchLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>&,
                                const vector<Blob<Dtype>*>& top) {
  const vector<int>& shape = records_->shape();
  top[0]->Reshape({rows_, shape[0], shape[1], shape[2]});
  if (top.size() > 1) top[1]->Reshape(vector<int>{rows_});
}

template <typename Dtype>
Draw BatchLayer<Dtype>::CurrentDraw() const {
  const Step& step = this->step();
  const BatchParameter& param = this->layer_param_.batch_param();
  const uint64_t rows = rows_, stride = rows * step.ranks;
  if (this->phase_ != TRAIN) return {0, step.pass * rows, rows};
  return {param.has_seed() ? param.seed() : step.seed,
          step.batch() * stride + step.rank * rows, stride};
}

template <typename Dtype>
int BatchLayer<Dtype>::CountThreads() const {
  if (const int given = this->layer_param_.batch_param().threads()) {
    return given;
  }
  // On the CPU the net needs the cores, and takes far longer than a batch does.
  const int share = Caffe::mode() == Caffe::GPU ? 2 : 16;
  return std::clamp(CpuCount() / share / this->step().ranks, 1, 8);
}

template <typename Dtype>
void BatchLayer<Dtype>::Fill(const Draw& draw, int begin, int end,
                             Dtype* buffer) const {
  const ErrorScope scope(this->layer_param_);
  const uint64_t order = RandomKey(draw.seed, "order");
  const uint64_t changes = RandomKey(draw.seed, "augment");
  const size_t size = augmenter_.size();
  constexpr bool kFloat = std::is_same_v<Dtype, float>;
  vector<float> narrow(kFloat ? 0 : size);
  Datum datum;
  for (int row = begin; row < end; ++row) {
    const uint64_t place = draw.first + row, key = Random(changes, place);
    records_->Read(sampler_->Record(order, place, draw.stride), &datum);
    Dtype* values = buffer + row * size;
    float* out = kFloat ? reinterpret_cast<float*>(values) : narrow.data();
    if (datum.data().size() == size) {
      augmenter_.Apply(reinterpret_cast<const uint8_t*>(datum.data().data()),
                       key, out);
    } else {
      augmenter_.Apply(datum.float_data().data(), key, out);
    }
    std::copy(narrow.begin(), narrow.end(), values);
    buffer[rows_ * size + row] = datum.label();
  }
}

template <typename Dtype>
void BatchLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>&,
                                    const vector<Blob<Dtype>*>& top) {
  if (!loader_ || !loader_->made_here) {
    loader_ = LeakAfterFork(new BatchLoader(
        rows_, sizeof(Dtype) * rows_ * (augmenter_.size() + size_t{1}),
        CountThreads(), [this](const Draw& draw, int begin, int end, void* to) {
          Fill(draw, begin, end, static_cast<Dtype*>(to));
        }));
  }
  const Dtype* from = static_cast<const Dtype*>(loader_->Get(CurrentDraw()));
  for (Blob<Dtype>* blob : top) {
    // Labels stay on the host too, where the losses check them with no wait.
    if (Caffe::mode() == Caffe::CPU || blob != top[0]) {
      std::copy_n(from, blob->count(), blob->mutable_cpu_data());
    } else {
#ifndef CPU_ONLY
      CUDA_CHECK(cudaMemcpyAsync(blob->mutable_gpu_data(), from,
                                 sizeof(Dtype) * blob->count(),
                                 cudaMemcpyHostToDevice));
#endif
    }
    from += blob->count();
  }
}

INSTANTIATE_CLASS(BatchLayer);
REGISTER_LAYER_CLASS(Batch);

}  // namespace caffe
