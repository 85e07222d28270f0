// The per-channel CUDA kernels.
//
// They run on a grid of (channels, part). A block takes a warp's width of
// channels, so that its loads are dense. A sum
// takes two kernels, one that leaves each block's part and one that adds the
// parts in order, so it needs no atomics.

#ifndef CAFFE_ENGINE_GPU_CHANNEL_KERNELS_CUH_
#define CAFFE_ENGINE_GPU_CHANNEL_KERNELS_CUH_

#include <cuda_runtime.h>

#include "caffe/engine/device.hpp"

namespace caffe::engine {
namespace {

constexpr int kThreads = 256;

/// The channels of one block.
KERNELS_HOST_DEVICE unsigned LanesOf(ChannelLayout layout) {
  return layout.channels > 1 ? 32 : 1;
}

/// This thread's values are at(j) for j = first, first + step, ... below end.
/// Blobs hold under 2^31 values, so unsigned indices cannot wrap.
struct Walk {
  __device__ explicit Walk(ChannelLayout layout)
      : lanes(LanesOf(layout)),
        channels(layout.channels),
        channel(blockIdx.x * lanes + threadIdx.x % lanes),
        first((blockIdx.y * kThreads + threadIdx.x) / lanes),
        step(gridDim.y * kThreads / lanes),
        end(channel < channels ? layout.outer : 0) {}

  __device__ unsigned at(unsigned j) const { return j * channels + channel; }
  /// A channel that exists, also for the idle lanes of the last block.
  __device__ int safe_channel() const { return end ? channel : 0; }
  /// Where its block's sums for its channel go, if this thread writes them.
  __device__ bool leads() const { return end && threadIdx.x < lanes; }
  __device__ unsigned part() const { return blockIdx.y * channels + channel; }

  /// The sum over the block's threads of this channel. All must call it.
  __device__ float Sum(float value) const {
    __shared__ float values[kThreads];
    values[threadIdx.x] = value;
    __syncthreads();
    for (unsigned half = kThreads / 2; half >= lanes; half /= 2) {
      if (threadIdx.x < half) values[threadIdx.x] += values[threadIdx.x + half];
      __syncthreads();
    }
    const float sum = values[threadIdx.x % lanes];
    __syncthreads();  // Or the next call would overwrite it too soon.
    return sum;
  }

  unsigned lanes, channels, channel, first, step, end;
};

struct BlockMoments {
  float count, mean, scatter;
};

struct GradientSums {
  float dv, dv_z, slope;
};

/// Two passes, since E(x^2) - E(x)^2 cancels; the second reads from the cache.
template <typename T>
__global__ void PartMoments(ChannelLayout layout, const T* __restrict__ x,
                            BlockMoments* __restrict__ parts) {
  const Walk walk(layout);
  float count = 0, sum = 0, scatter = 0;
  for (unsigned j = walk.first; j < walk.end; j += walk.step) {
    count += 1;
    sum += Load(x[walk.at(j)]);
  }
  count = walk.Sum(count);
  const float mean = walk.Sum(sum) / count;
  for (unsigned j = walk.first; j < walk.end; j += walk.step) {
    const float offset = Load(x[walk.at(j)]) - mean;
    scatter += offset * offset;
  }
  scatter = walk.Sum(scatter);
  if (walk.leads()) parts[walk.part()] = {count, mean, scatter};
}

__global__ void JoinMoments(int channels, int part_count,
                            const BlockMoments* __restrict__ parts, float* mean,
                            float* variance, RunningStatistics stored) {
  const int c = blockIdx.x * kThreads + threadIdx.x;
  if (c >= channels) return;
  double n = 0, sum = 0, scatter = 0;
  for (int p = 0; p < part_count; ++p) {
    const BlockMoments part = parts[p * channels + c];
    n += part.count;
    sum += static_cast<double>(part.count) * part.mean;
  }
  const double average = sum / n;
  for (int p = 0; p < part_count; ++p) {
    const BlockMoments part = parts[p * channels + c];
    const double offset = part.mean - average;
    scatter += part.scatter + part.count * offset * offset;
  }
  mean[c] = average;
  variance[c] = scatter / n;
  stored.Add(c, n, average, scatter);
}

__global__ void DivideStatistics(int channels, const float* means,
                                 const float* variances, const float* weight,
                                 float* mean, float* variance) {
  const int c = blockIdx.x * kThreads + threadIdx.x;
  if (c >= channels) return;
  const float factor = *weight == 0 ? 0 : 1 / *weight;
  mean[c] = factor * means[c];
  variance[c] = factor * variances[c];
}

__device__ float Affine(const Coefficients& k, float x) {
  return fmaf(x - k.mean, k.gain, k.bias);
}

template <typename T>
__global__ void MapValues(ChannelLayout layout, ChannelMap map, const T* x,
                          const T* addend, T* y) {
  const Walk walk(layout);
  const Coefficients k(map, walk.safe_channel());
  for (unsigned j = walk.first; j < walk.end; j += walk.step) {
    const unsigned i = walk.at(j);
    const float v = Affine(k, Load(x[i])) + (addend ? Load(addend[i]) : 0);
    Store(Relu(v, k.slope), y[i]);
  }
}

template <typename T>
__global__ void PartSums(ChannelLayout layout, ChannelMap map, const T* x,
                         const T* dy, const T* y, T* gated,
                         GradientSums* __restrict__ parts) {
  const Walk walk(layout);
  const Coefficients k(map, walk.safe_channel());
  GradientSums sums{};
  for (unsigned j = walk.first; j < walk.end; j += walk.step) {
    const unsigned i = walk.at(j);
    const float value = Load(x[i]), diff = Load(dy[i]);
    const float v = y ? Load(y[i]) : Affine(k, value),
                dv = ReluGradient(diff, v, k.slope);
    if (y) Store(dv, gated[i]);
    sums.dv += dv;
    sums.dv_z += dv * (value - k.mean);
    sums.slope += diff * (v > 0 ? 0 : v);
  }
  sums.dv = walk.Sum(sums.dv);
  sums.dv_z = walk.Sum(sums.dv_z) * k.inverse_deviation;
  if (map.slopes) sums.slope = walk.Sum(sums.slope);
  if (walk.leads()) parts[walk.part()] = sums;
}

/// Leaves each channel's totals as its first part.
__global__ void JoinSums(int channels, int part_count, GradientSums* parts,
                         ChannelDiffs diffs) {
  const int c = blockIdx.x * kThreads + threadIdx.x;
  if (c >= channels) return;
  GradientSums total{};
  for (int p = 0; p < part_count; ++p) {
    const GradientSums part = parts[p * channels + c];
    total = {total.dv + part.dv, total.dv_z + part.dv_z,
             total.slope + part.slope};
  }
  parts[c] = total;
  if (diffs.bias) diffs.bias[c] += total.dv;
  if (diffs.scale) diffs.scale[c] += total.dv_z;
  if (diffs.slopes) diffs.slopes[c] += total.slope;
}

/// `totals` is null unless the mean and variance are functions of x.
template <typename T>
__global__ void InputGradients(ChannelLayout layout, ChannelMap map,
                               const GradientSums* totals, const T* x,
                               const T* dy, T* dx) {
  const Walk walk(layout);
  if (!walk.end) return;
  const Coefficients k(map, walk.channel);
  const GradientSums total = totals ? totals[walk.channel] : GradientSums{};
  const float offset = total.dv / walk.end;
  const float tilt = total.dv_z * k.inverse_deviation / walk.end;
  for (unsigned j = walk.first; j < walk.end; j += walk.step) {
    const unsigned i = walk.at(j);
    const float value = Load(x[i]);
    const float dv = ReluGradient(Load(dy[i]), Affine(k, value), k.slope);
    Store(k.gain * (totals ? dv - offset - tilt * (value - k.mean) : dv),
          dx[i]);
  }
}

}  // namespace
}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_GPU_CHANNEL_KERNELS_CUH_
