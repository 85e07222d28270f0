// BatchNorm and Scale, alone or as one pass.

#include "caffe/engines/blobs.hpp"
#include "caffe/engines/layers.hpp"

namespace caffe::engines {

ChannelMap BatchNorm::MapWith(const Tail& tail) const {
  ChannelMap map = tail.scale ? tail.scale->map() : ChannelMap();
  map.mean = Data(mean_);
  map.variance = Data(variance_);
  map.eps = eps_;
  map.slope = tail.slope;
  return map;
}

void BatchNorm::ForwardWith(const Tail& tail, bool save,
                            const Blob<float>& bottom, Blob<float>& top) {
  const Device& device = CurrentDevice();
  const float* x = Data(bottom);
  if (use_global_stats_) {
    const float* weight = Data(*blobs_[2]);
    device.Average(channels_, Data(*blobs_[0]), weight, MutableData(mean_));
    device.Average(channels_, Data(*blobs_[1]), weight, MutableData(variance_));
  } else {
    device.Measure(ChannelsOf(bottom), x, MutableData(mean_),
                   MutableData(variance_),
                   {MutableData(*blobs_[0]), MutableData(*blobs_[1]),
                    MutableData(*blobs_[2]), moving_average_fraction_});
  }
  device.Map(ChannelsOf(bottom), MapWith(tail), x,
             save ? MutableData(x_norm_) : nullptr, MutableData(top));
  if (tail.scale) tail.scale->input_ = &x_norm_;
}

void BatchNorm::BackwardWith(const Tail& tail, const Blob<float>& top,
                             Blob<float>& bottom) {
  ChannelDiffs diffs = tail.scale ? tail.scale->diffs() : ChannelDiffs();
  const float* dy = Diff(top);
  diffs.x = MutableDiff(bottom);
  const bool saved = tail.scale || !use_global_stats_;
  CurrentDevice().MapBackward(ChannelsOf(bottom), MapWith(tail),
                              !use_global_stats_,
                              saved ? Data(x_norm_) : nullptr, dy, diffs);
}

bool BatchNorm::ran_with(const Scale& scale) const {
  return scale.input_ == &x_norm_;
}

void BatchNorm::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  // A later in-place layer may overwrite the top, which Backward needs.
  ForwardWith({}, !use_global_stats_, *bottom[0], *top[0]);
}

void BatchNorm::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                             const Blobs& bottom) {
  if (propagate_down[0]) BackwardWith({}, *top[0], *bottom[0]);
}

bool Scale::by_channel() const {
  return layer_param_.scale_param().axis() == 1 && blobs_[0]->num_axes() == 1;
}

ChannelMap Scale::map() const {
  ChannelMap map;
  map.scale = Data(*blobs_[0]);
  if (bias_layer_) map.bias = Data(*blobs_[1]);
  return map;
}

ChannelDiffs Scale::diffs() {
  return {nullptr, param_propagate_down(0) ? MutableDiff(*blobs_[0]) : nullptr,
          param_propagate_down(1) ? MutableDiff(*blobs_[1]) : nullptr};
}

void Scale::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  if (bottom.size() > 1) {
    return OnGpu() ? ScaleLayer::Forward_gpu(bottom, top)
                   : ScaleLayer::Forward_cpu(bottom, top);
  }
  const bool in_place = bottom[0] == top[0];
  const float* x = Data(*bottom[0]);
  CurrentDevice().Map(layout(), map(), x,
                      in_place ? MutableData(temp_) : nullptr,
                      MutableData(*top[0]));
  input_ = &temp_;
}

void Scale::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                         const Blobs& bottom) {
  if (bottom.size() > 1) {
    return OnGpu() ? ScaleLayer::Backward_gpu(top, propagate_down, bottom)
                   : ScaleLayer::Backward_cpu(top, propagate_down, bottom);
  }
  ChannelDiffs wanted = diffs();
  const float* dy = Diff(*top[0]);
  if (propagate_down[0]) wanted.x = MutableDiff(*bottom[0]);
  const Blob<float>& x = bottom[0] == top[0] ? *input_ : *bottom[0];
  CurrentDevice().MapBackward(layout(), map(), false, Data(x), dy, wanted);
}

}  // namespace caffe::engines
