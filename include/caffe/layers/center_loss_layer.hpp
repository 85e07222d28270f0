#ifndef CAFFE_LAYERS_CENTER_LOSS_LAYER_HPP_
#define CAFFE_LAYERS_CENTER_LOSS_LAYER_HPP_

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "caffe/blob.hpp"
#include "caffe/layer_state.hpp"
#include "caffe/layers/center_loss_settings.hpp"
#include "caffe/layers/loss_layer.hpp"
#include "kernels/center_loss/cpu.hpp"
#include "kernels/center_loss/gpu.hpp"

namespace caffe {

/**
 * @brief Pulls each feature toward the center of its class (Wen, Zhang, Li and
 *        Qiao, ECCV 2016).
 *
 * Row i has feature x_i, label y_i and weight w_i. Class j has center c_j, and
 * n_j is the sum of w_i over its rows in one training step. Z is loss_param's
 * normalizer, which the weights do not change.
 *
 *     p_i    = max(0, 1 - margin / |x_i - c[y_i]|)      1 if there is no margin
 *     e_i    = p_i (x_i - c[y_i])
 *     L      = sum_i w_i |e_i|^2 / (2 Z)
 *     dL/dx  = top_diff w_i e_i / Z
 *     c_j   += alpha sum_{y_i = j} w_i e_i / (1 + n_j)
 *
 * kernels/center_loss/distance.hpp has p_i, e_i and L for the L1 and cosine
 * distances.
 *
 * Bottoms: the features, one label for each row (see the proto's `axis`) and,
 *          optionally, one weight for each row. Without them w_i is 1.
 * Tops: L and, optionally, the sum of p_i.
 * Blob: the centers, (num_output, D). The solver never touches them.
 *
 * Forward moves no center. Backward overwrites the features' diff and, in the
 * TRAIN phase, stages n_j and the sums. The centers move when the net commits
 * the stage (see LayerState).
 */
template <typename Dtype>
class CenterLossLayer : public LossLayer<Dtype>, private LayerState {
 public:
  explicit CenterLossLayer(const LayerParameter& param)
      : LossLayer<Dtype>(param) {}
  void LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                  const vector<Blob<Dtype>*>& top) override;
  void Reshape(const vector<Blob<Dtype>*>& bottom,
               const vector<Blob<Dtype>*>& top) override;

  const char* type() const override { return "CenterLoss"; }
  int ExactNumBottomBlobs() const override { return -1; }
  int MinBottomBlobs() const override { return 2; }
  int MaxBottomBlobs() const override { return 3; }
  bool AllowForceBackward(int bottom) const override { return bottom == 0; }
  int ExactNumTopBlobs() const override { return -1; }
  int MinTopBlobs() const override { return 1; }
  int MaxTopBlobs() const override { return 2; }
  LayerState* state() override { return this; }

 protected:
  void Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Forward_gpu(const vector<Blob<Dtype>*>& bottom,
                   const vector<Blob<Dtype>*>& top) override;
  void Backward_cpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;
  void Backward_gpu(const vector<Blob<Dtype>*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob<Dtype>*>& bottom) override;

 private:
  void Clear() override;
  void Check() override;
  void Commit() override;
  string Export() override;
  void Merge(const vector<string>& stages) override;

  void FindRows(const Blob<Dtype>& features, const Blob<Dtype>& labels);
  void CheckCenters() const;
  void CheckWeights(const Blob<Dtype>& weights,
                    const Blob<Dtype>& labels) const;
  void CheckBatch(const kernels::Totals& totals,
                  const vector<Blob<Dtype>*>& bottom) const;
  void WriteTops(const kernels::Totals& totals,
                 const vector<Blob<Dtype>*>& top) const;
  /// Refuses a bad batch, or writes the tops.
  void FinishForward(const kernels::Totals& totals,
                     const vector<Blob<Dtype>*>& bottom,
                     const vector<Blob<Dtype>*>& top);
  /// Checks that Backward may run. False if it has nothing to do.
  bool StartBackward(const vector<bool>& propagate_down,
                     const vector<Blob<Dtype>*>& bottom);
  Dtype Normalizer(int valid_rows) const;
  bool learning() const { return this->phase_ == TRAIN && rule_.alpha > 0; }
  bool staged() const { return stage_->size() || (gpu_ && gpu_->has_stage()); }
  /// Moves what the GPU has staged to stage_.
  void CollectStage();

  CenterLossSettings settings_;
  kernels::Rule<Dtype> rule_;
  int outer_ = 0, dim_ = 0, inner_ = 0;
  Dtype normalizer_ = 1;
  /// Where the current batch passed Forward, if it did.
  std::optional<Caffe::Brew> forward_mode_;
  bool merged_ = false;

  std::optional<kernels::Stage<Dtype>> stage_;
  std::optional<kernels::Cpu<Dtype>> cpu_;
  std::shared_ptr<kernels::Gpu<Dtype>> gpu_;

  /// All that a backward pass depends on: its scale, and how often the
  /// features, their gradient and the centers have been written.
  using BackwardInputs = std::tuple<Dtype, size_t, size_t, size_t>;
  BackwardInputs InputsOfBackward(const Blob<Dtype>& features,
                                  const Blob<Dtype>& loss) const;
  /// Whether the last Backward_gpu wrote a gradient, as the next likely will.
  bool propagated_ = false;
  /// Set if Forward_gpu has done the backward pass's work too.
  std::optional<BackwardInputs> done_early_;
};

}  // namespace caffe

#endif  // CAFFE_LAYERS_CENTER_LOSS_LAYER_HPP_
