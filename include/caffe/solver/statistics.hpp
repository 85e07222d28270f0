#ifndef CAFFE_SOLVER_STATISTICS_HPP_
#define CAFFE_SOLVER_STATISTICS_HPP_

#include <vector>

#include "caffe/layer.hpp"

namespace caffe {

/**
 * @brief A net's BatchNorm statistics and the weights that Forward overwrites,
 *        with their values before this step.
 *
 * They move in Forward, and must stay learnable blobs because solver states
 * count them. So they are not staged: a step that fails puts them back.
 */
template <typename Dtype>
class Statistics {
 public:
  /// Takes those of the layer's blobs that move in Forward.
  void Add(Layer<Dtype>& layer);
  const vector<Blob<Dtype>*>& blobs() const { return live_; }

  void Save();
  void Keep() { saved_ = false; }
  void PutBack();

  /// What a snapshot holds for any blob of the net, even in mid-step.
  const Blob<Dtype>& Committed(const Blob<Dtype>& blob) const;
  /// Corrects what the layer's ToProto wrote in the same way.
  void Amend(Layer<Dtype>& layer, LayerParameter* written) const;

 private:
  void Copy(bool back);

  vector<Blob<Dtype>*> live_;
  vector<shared_ptr<Blob<Dtype>>> before_;
  bool saved_ = false;
};

}  // namespace caffe

#endif  // CAFFE_SOLVER_STATISTICS_HPP_
