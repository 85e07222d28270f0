#ifndef CAFFE_FORKS_PERMUTATION_LAYERS_HPP_
#define CAFFE_FORKS_PERMUTATION_LAYERS_HPP_

#include <vector>

#include "caffe/layer.hpp"

namespace caffe {

/// A layer that only moves values about, so that its gradient moves them back.
template <typename Dtype>
class PermutationLayer : public Layer<Dtype> {
 public:
  using Layer<Dtype>::Layer;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  int ExactNumBottomBlobs() const override { return 1; }
  int ExactNumTopBlobs() const override { return 1; }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;

  virtual void CheckShape(const Blob<Dtype>& x) const = 0;
  /// Moves values that are shaped like x, on the device of Caffe's mode.
  virtual void Move(const Blob<Dtype>& x, bool back, const Dtype* from,
                    Dtype* to) const = 0;
};

/// Mirrors pictures of shape (N, C, H, W), across their width or height.
template <typename Dtype>
class FlipLayer : public PermutationLayer<Dtype> {
 public:
  using PermutationLayer<Dtype>::PermutationLayer;
  const char* type() const override { return "Flip"; }

 protected:
  void CheckShape(const Blob<Dtype>& x) const override;
  void Move(const Blob<Dtype>& x, bool back, const Dtype* from,
            Dtype* to) const override;
};

/// Of G groups of n channels, moves channel i n + j to j G + i.
template <typename Dtype>
class ShuffleChannelLayer : public PermutationLayer<Dtype> {
 public:
  using PermutationLayer<Dtype>::PermutationLayer;
  const char* type() const override { return "ShuffleChannel"; }

 protected:
  void CheckShape(const Blob<Dtype>& x) const override;
  void Move(const Blob<Dtype>& x, bool back, const Dtype* from,
            Dtype* to) const override;
};

}  // namespace caffe

#endif  // CAFFE_FORKS_PERMUTATION_LAYERS_HPP_
