// How Caffe's data layers go on where a snapshot stopped. The patches only
// declare these members.

#include "caffe/io/text_files.hpp"
#include "caffe/layers/data_layer.hpp"
#include "caffe/layers/image_data_layer.hpp"

namespace caffe {

template <typename Dtype>
void BasePrefetchingDataLayer<Dtype>::RestartPrefetch(
    uint64_t batches, const std::function<void()>& move) {
  StopInternalThread();
  if (prefetch_current_) {
    prefetch_current_->last_use_.Set();
  }
  Batch<Dtype>* batch;
  while (prefetch_full_.try_pop(&batch) || prefetch_free_.try_pop(&batch)) {
  }
  for (const auto& free : prefetch_) {
    prefetch_free_.push(free.get());
  }
  prefetch_current_ = NULL;
  prefetch_step_ = this->step();
  prefetched_ = batches;
  move();
  StartInternalThread();
}

template <typename Dtype>
void DataLayer<Dtype>::Seek(uint64_t batches) {
  this->RestartPrefetch(batches, [&] {
    offset_ = batches * this->layer_param_.data_param().batch_size() *
              Caffe::solver_count();
    cursor_->SeekToFirst();
    for (uint64_t at = 0, goal = offset_; at < goal;) {
      cursor_->Next();
      ++at;
      if (!cursor_->valid()) {  // Whole epochs need no second walk.
        goal %= at;
        at = 0;
        cursor_->SeekToFirst();
      }
    }
  });
}

template <typename Dtype>
void ImageDataLayer<Dtype>::ReadLines() {
  lines_ = ReadImageList(this->layer_param_.image_data_param().source());
  if (this->phase_ == TRAIN) {  // Each rank keeps its own share.
    size_t kept = 0;
    for (size_t i = Caffe::solver_rank(); i < lines_.size();
         i += Caffe::solver_count()) {
      lines_[kept++] = lines_[i];
    }
    lines_.resize(kept);
  }
}

template <typename Dtype>
void ImageDataLayer<Dtype>::Seek(uint64_t batches) {
  this->RestartPrefetch(batches, [&] {
    const ImageDataParameter& param = this->layer_param_.image_data_param();
    const uint64_t line = first_line_ + batches * param.batch_size();
    if (param.shuffle()) {
      ReadLines();
      prefetch_rng_.reset(new Caffe::RNG(shuffle_seed_));
      for (uint64_t i = 0; i <= line / lines_.size(); ++i) {
        ShuffleImages();
      }
    }
    lines_id_ = line % lines_.size();
  });
}

#define INSTANTIATE_SEEKING(T)                                \
  template void BasePrefetchingDataLayer<T>::RestartPrefetch( \
      uint64_t, const std::function<void()>&);                \
  template void DataLayer<T>::Seek(uint64_t);                 \
  template void ImageDataLayer<T>::ReadLines();               \
  template void ImageDataLayer<T>::Seek(uint64_t);

INSTANTIATE_SEEKING(float)
INSTANTIATE_SEEKING(double)

}  // namespace caffe
