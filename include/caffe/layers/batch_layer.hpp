#ifndef CAFFE_LAYERS_BATCH_LAYER_HPP_
#define CAFFE_LAYERS_BATCH_LAYER_HPP_

#include <optional>
#include <vector>

#include "caffe/io/batch_loader.hpp"
#include "caffe/io/records.hpp"
#include "caffe/layer.hpp"
#include "kernels/augment.hpp"
#include "kernels/sampler.hpp"

namespace caffe {

/**
 * @brief Draws the batch of (seed, iteration, rank) from an LMDB.
 *
 * The ranks' batches of one pass are consecutive ranges of one stream, so
 * together they are the batch that one process would draw, augmentation
 * included. In the TEST phase, each test reads in order from the first record.
 *
 * Tops: the data, (batch_size, channels, height, width), and the labels.
 */
template <typename Dtype>
class BatchLayer : public Layer<Dtype> {
 public:
  explicit BatchLayer(const LayerParameter& param) : Layer<Dtype>(param) {}
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "Batch"; }
  int ExactNumBottomBlobs() const override { return 0; }
  int MinTopBlobs() const override { return 1; }
  int MaxTopBlobs() const override { return 2; }

 protected:
  /// Serves both devices.
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>&, const vector<bool>&,
                    const vector<Blob<Dtype>*>&) override {}

 private:
  Draw CurrentDraw() const;
  int CountThreads() const;
  /// A buffer holds the data of all rows, and then their labels.
  void Fill(const Draw& draw, int begin, int end, Dtype* buffer) const;

  int rows_ = 0;
  std::optional<Records> records_;
  std::optional<kernels::Sampler> sampler_;
  kernels::Augmenter augmenter_;
  shared_ptr<BatchLoader> loader_;  // Last, as its threads read the others.
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_BATCH_LAYER_HPP_
