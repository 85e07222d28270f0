// The per-channel CUDA kernels.
//
// They run on a grid of (channels, part). A block takes a warp's width of
// channels, so that its loads are dense. In a sum each block leaves its part,
// and the last one to finish adds the parts in order. So a sum is one launch,
// and repeats bit for bit.

#ifndef CAFFE_ENGINE_GPU_CHANNEL_KERNELS_CUH_
#define CAFFE_ENGINE_GPU_CHANNEL_KERNELS_CUH_

#include <cuda_runtime.h>

#include "caffe/engine/device.hpp"

namespace caffe::engine {
namespace {

constexpr int kThreads = 256, kWarp = 32;

/// The channels of one block.
KERNELS_HOST_DEVICE unsigned LanesOf(ChannelLayout layout) {
  return layout.channels > 1 ? kWarp : 1;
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
  /// Whether this thread writes its channel's sums.
  __device__ bool leads() const { return end && threadIdx.x < lanes; }

  /// The sum over the block's threads of this channel. All must call it.
  template <typename T>
  __device__ T Sum(T value) const {
    __shared__ T values[kThreads];
    for (unsigned distance = kWarp / 2; distance >= lanes; distance /= 2) {
      value += __shfl_xor_sync(~0u, value, distance);
    }
    values[threadIdx.x] = value;
    __syncthreads();
    T sum = 0;
    for (int i = threadIdx.x % kWarp; i < kThreads; i += kWarp)
      sum += values[i];
    __syncthreads();  // Or the next call would overwrite it too soon.
    return sum;
  }

  /// Leaves the block's part, and says whether all the others for its channels
  /// are there too. `finished` counts them, and is zero between kernels.
  template <typename Part>
  __device__ bool LeaveLast(Part own, Part* parts, unsigned* finished) const {
    if (leads()) parts[blockIdx.y * channels + channel] = own;
    __threadfence();
    __syncthreads();
    if (gridDim.y == 1) return true;
    __shared__ bool last;
    if (threadIdx.x == 0) {
      last = atomicAdd(&finished[blockIdx.x], 1u) == gridDim.y - 1;
      if (last) finished[blockIdx.x] = 0;
      __threadfence();
    }
    __syncthreads();
    return last;
  }

  /// The sum of term(part) over all of this channel's parts.
  template <typename Part, typename Term>
  __device__ auto SumParts(const Part* parts, Term term) const {
    decltype(term(*parts)) sum = 0;
    for (unsigned p = threadIdx.x / lanes; end && p < gridDim.y;
         p += kThreads / lanes) {
      sum += term(parts[p * channels + channel]);
    }
    return Sum(sum);
  }

  unsigned lanes, channels, channel, first, step, end;
};

struct BlockMoments {
  float count, mean, scatter;
};

struct GradientSums {
  float dv, dv_z, slope;
};

/// E(x^2) - E(x)^2 would cancel, so each thread measures from its first value.
template <typename T>
__global__ void MeasureChannels(ChannelLayout layout, const T* __restrict__ x,
                                BlockMoments* parts, unsigned* finished,
                                float* means, float* variances,
                                RunningStatistics stored) {
  const Walk walk(layout);
  const float origin = walk.first < walk.end ? Load(x[walk.at(walk.first)]) : 0;
  float count = 0, sum = 0, squares = 0;
#pragma unroll 4
  for (unsigned j = walk.first; j < walk.end; j += walk.step) {
    const float offset = Load(x[walk.at(j)]) - origin;
    count += 1;
    sum += offset;
    squares += offset * offset;
  }
  const float shift = count ? sum / count : 0;
  BlockMoments block{walk.Sum(count)};
  block.mean = walk.Sum(count * (origin + shift)) / block.count;
  const float gap = origin - block.mean + shift;
  block.scatter = walk.Sum(squares - sum * shift + count * gap * gap);
  if (!walk.LeaveLast(block, parts, finished)) return;

  const double n = layout.outer;
  const double mean = walk.SumParts(parts, [](BlockMoments part) {
    return static_cast<double>(part.count) * part.mean;
  }) / n;
  const double scatter = walk.SumParts(parts, [=](BlockMoments part) {
    return part.scatter + part.count * (part.mean - mean) * (part.mean - mean);
  });
  if (!walk.leads()) return;
  means[walk.channel] = mean;
  variances[walk.channel] = scatter / n;
  stored.Add(walk.channel, n, mean, scatter);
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
  kernels::WithActivation(map.activation.row, [&](auto f) {
    for (unsigned j = walk.first; j < walk.end; j += walk.step) {
      const unsigned i = walk.at(j);
      const float v = Affine(k, Load(x[i])) + (addend ? Load(addend[i]) : 0);
      Store(f.Value(v, {0, k.slope, map.activation.b}), y[i]);
    }
  });
}

/// Leaves each channel's totals as its first part.
template <typename T>
__global__ void SumGradients(ChannelLayout layout, ChannelMap map, const T* x,
                             const T* dy, ChannelDiffs diffs,
                             GradientSums* parts, unsigned* finished) {
  const Walk walk(layout);
  const T* y = static_cast<const T*>(diffs.y);
  T* gated = static_cast<T*>(diffs.v);
  const Coefficients k(map, walk.safe_channel());
  GradientSums sums{};
  kernels::WithActivation(map.activation.row, [&](auto f) {
    for (unsigned j = walk.first; j < walk.end; j += walk.step) {
      const unsigned i = walk.at(j);
      const float value = Load(x[i]), diff = Load(dy[i]);
      const float v = y ? Load(y[i]) : Affine(k, value),
                  dv = diff * f.Slope(v, {0, k.slope, map.activation.b});
      if (gated) Store(dv, gated[i]);
      sums.dv += dv;
      sums.dv_z += dv * (value - k.mean);
      sums.slope += diff * (v > 0 ? 0 : v);
    }
  });
  sums.dv = walk.Sum(sums.dv);
  sums.dv_z = walk.Sum(sums.dv_z) * k.inverse_deviation;
  if (map.slopes) sums.slope = walk.Sum(sums.slope);
  if (!walk.LeaveLast(sums, parts, finished)) return;

  sums.dv = walk.SumParts(parts, [](GradientSums part) { return part.dv; });
  sums.dv_z = walk.SumParts(parts, [](GradientSums part) { return part.dv_z; });
  if (map.slopes) {
    sums.slope =
        walk.SumParts(parts, [](GradientSums part) { return part.slope; });
  }
  if (!walk.leads()) return;
  const int c = walk.channel;
  parts[c] = sums;
  if (diffs.bias) diffs.bias[c] += sums.dv;
  if (diffs.scale) diffs.scale[c] += sums.dv_z;
  if (diffs.slopes) diffs.slopes[c] += sums.slope;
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
    const float dv = Load(dy[i]) * kernels::activations::ReLU::Slope(
                                       Affine(k, value), {0, k.slope});
    Store(k.gain * (totals ? dv - offset - tilt * (value - k.mean) : dv),
          dx[i]);
  }
}

}  // namespace
}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_GPU_CHANNEL_KERNELS_CUH_
