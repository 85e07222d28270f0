// ReLU and PReLU on the CPU.

#include <algorithm>

#include "caffe/engines/blobs.hpp"
#include "caffe/engines/channel_tiles.hpp"
#include "caffe/engines/layers.hpp"
#include "caffe/util/simd.hpp"

namespace caffe::engines {
namespace {

CAFFE_SIMD_CLONES void ReLUForward(int size, float slope, const float* x,
                                   float* y) {
#pragma omp simd
  for (int i = 0; i < size; ++i) y[i] = Rectified(x[i], slope);
}

CAFFE_SIMD_CLONES void ReLUBackward(int size, float slope, const float* x,
                                    const float* dy, float* dx) {
#pragma omp simd
  for (int i = 0; i < size; ++i) dx[i] = dy[i] * (x[i] > 0 ? 1 : slope);
}

CAFFE_SIMD_CLONES void PReLUForward(const Tile& tile, const float* slopes,
                                    const float* x, float* saved_x, float* y) {
  Lanes slope;
  tile.Spread(slope, [&](int c) { return slopes[c]; });
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
    if (saved_x) std::copy_n(x + row.start, row.size, saved_x + row.start);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      y[row.start + j] = Rectified(x[row.start + j], slope[j]);
    }
  }
}

CAFFE_SIMD_CLONES void PReLUBackward(const Tile& tile, const float* slopes,
                                     const float* x, const float* dy, float* dx,
                                     ChannelSums* slopes_diff) {
  Lanes slope, sum{};
  tile.Spread(slope, [&](int c) { return slopes[c]; });
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      const float value = x[row.start + j], diff = dy[row.start + j];
      sum[j] += diff * (value > 0 ? 0 : value);
      if (dx) dx[row.start + j] = diff * (value > 0 ? 1 : slope[j]);
    }
  }
  tile.Fold(sum, slopes_diff);
}

}  // namespace

void ReLU::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  const float* x = bottom[0]->cpu_data();
  float* y = top[0]->mutable_cpu_data();
  ForEachPiece(top[0]->count(), [&](int64_t at, int size) {
    ReLUForward(size, slope(), x + at, y + at);
  });
}

void ReLU::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                        const Blobs& bottom) {
  if (!propagate_down[0]) return;
  const float *x = bottom[0]->cpu_data(), *dy = top[0]->cpu_diff();
  float* dx = bottom[0]->mutable_cpu_diff();
  ForEachPiece(top[0]->count(), [&](int64_t at, int size) {
    ReLUBackward(size, slope(), x + at, dy + at, dx + at);
  });
}

ChannelLayout PReLU::layout(const Blob<float>& bottom) const {
  if (channel_shared_) return {bottom.shape(0), 1, bottom.count(1)};
  CHECK_EQ(bottom.shape(1), blobs_[0]->count())
      << "Layer " << layer_param_.name()
      << " has one slope for each channel, so the channels cannot change.";
  return ChannelsOf(bottom);
}

void PReLU::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  ForEachTile(layout(*bottom[0]), PReLUForward, blobs_[0]->cpu_data(),
              bottom[0]->cpu_data(),
              bottom[0] == top[0] ? bottom_memory_.mutable_cpu_data() : nullptr,
              top[0]->mutable_cpu_data());
}

void PReLU::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                         const Blobs& bottom) {
  const Blob<float>& x = bottom[0] == top[0] ? bottom_memory_ : *bottom[0];
  ChannelSums sums(layout(x));
  ForEachTile(layout(x), PReLUBackward, blobs_[0]->cpu_data(), x.cpu_data(),
              top[0]->cpu_diff(),
              propagate_down[0] ? bottom[0]->mutable_cpu_diff() : nullptr,
              &sums);
  if (param_propagate_down(0)) sums.AddTo(blobs_[0]->mutable_cpu_diff());
}

}  // namespace caffe::engines
