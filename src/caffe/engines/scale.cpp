#include <algorithm>

#include "caffe/engines/layers.hpp"
#include "caffe/util/simd.hpp"

namespace caffe::engines {
namespace {

CAFFE_SIMD_CLONES void ScaleForward(const Tile& tile, const float* scales,
                                    const float* biases, const float* x,
                                    float* saved_x, float* y) {
  Lanes scale, bias;
  tile.Spread(scale, [&](int c) { return scales[c]; });
  tile.Spread(bias, [&](int c) { return biases ? biases[c] : 0; });
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
    if (saved_x) std::copy_n(x + row.start, row.size, saved_x + row.start);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      y[row.start + j] = x[row.start + j] * scale[j] + bias[j];
    }
  }
}

CAFFE_SIMD_CLONES void ScaleBackward(const Tile& tile, const float* scales,
                                     const float* x, const float* dy, float* dx,
                                     ChannelSums* dots, ChannelSums* sums) {
  Lanes scale, sum{}, dot{};
  tile.Spread(scale, [&](int c) { return scales[c]; });
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      const float diff = dy[row.start + j];
      sum[j] += diff;
      dot[j] += diff * x[row.start + j];
      if (dx) dx[row.start + j] = diff * scale[j];
    }
  }
  tile.Fold(dot, dots);
  tile.Fold(sum, sums);
}

}  // namespace

void Scale::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  if (bottom.size() > 1) return ScaleLayer::Forward_cpu(bottom, top);
  ForEachTile(layout(), ScaleForward, blobs_[0]->cpu_data(),
              bias_layer_ ? blobs_[1]->cpu_data() : nullptr,
              bottom[0]->cpu_data(),
              bottom[0] == top[0] ? temp_.mutable_cpu_data() : nullptr,
              top[0]->mutable_cpu_data());
}

void Scale::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                         const Blobs& bottom) {
  if (bottom.size() > 1) {
    return ScaleLayer::Backward_cpu(top, propagate_down, bottom);
  }
  const Blob<float>& x = bottom[0] == top[0] ? temp_ : *bottom[0];
  ChannelSums dots(layout()), sums(layout());
  ForEachTile(layout(), ScaleBackward, blobs_[0]->cpu_data(), x.cpu_data(),
              top[0]->cpu_diff(),
              propagate_down[0] ? bottom[0]->mutable_cpu_diff() : nullptr,
              &dots, &sums);
  if (param_propagate_down(0)) dots.AddTo(blobs_[0]->mutable_cpu_diff());
  if (param_propagate_down(1)) sums.AddTo(blobs_[1]->mutable_cpu_diff());
}

}  // namespace caffe::engines
