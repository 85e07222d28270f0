// The Device for CUDA. Everything goes on the default stream, as Caffe's own
// kernels do, and nothing here waits for the card.
//
// The per-channel kernels run on a grid of (channel, part): the blocks of one
// channel share its values. A sum takes two kernels, one that leaves each
// block's part and one that adds the parts in order, so it needs no atomics.

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "caffe/engines/device.hpp"

namespace caffe::engines {
namespace {

constexpr int kThreads = 256;

/// This thread's values of its block's channel are at(j) for j = first(),
/// first() + step(), ... below size. Blobs hold under 2^31 values.
struct Walk {
  __device__ explicit Walk(ChannelLayout layout)
      : channels(layout.channels),
        inner(layout.inner),
        size(layout.outer * layout.inner) {}

  __device__ unsigned first() const {
    return blockIdx.y * kThreads + threadIdx.x;
  }
  __device__ unsigned step() const { return gridDim.y * kThreads; }
  __device__ unsigned at(unsigned j) const {
    return (j / inner * channels + blockIdx.x) * inner + j % inner;
  }

  unsigned channels, inner, size;
};

/// A channel's coefficients of a ChannelMap.
struct Coefficients {
  __device__ Coefficients(const ChannelMap& map, int c)
      : mean(map.mean ? map.mean[c] : 0),
        gain(map.variance ? 1 / sqrtf(map.variance[c] + map.eps) : 1),
        scale(map.scale ? map.scale[c] : 1),
        bias(map.bias ? map.bias[c] : 0),
        slope(map.slope) {}

  __device__ float v(float z) const { return fmaf(scale, z, bias); }
  __device__ float dv(float z, float dy) const {
    return v(z) > 0 ? dy : slope * dy;
  }

  float mean, gain, scale, bias, slope;
};

/// The sum over the block, in every thread. All its threads must call it.
__device__ float BlockSum(float value) {
  __shared__ float values[kThreads];
  values[threadIdx.x] = value;
  __syncthreads();
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) values[threadIdx.x] += values[threadIdx.x + half];
    __syncthreads();
  }
  const float sum = values[0];
  __syncthreads();  // Or the next call would overwrite it too soon.
  return sum;
}

struct BlockMoments {
  float count, mean, scatter;
};

struct BlockSums {
  float dv, dv_z;
};

/// Two passes, since E(x^2) - E(x)^2 cancels; the second reads from the cache.
__global__ void PartMoments(ChannelLayout layout, const float* __restrict__ x,
                            BlockMoments* __restrict__ parts) {
  const Walk walk(layout);
  float count = 0, sum = 0, scatter = 0;
  for (unsigned j = walk.first(); j < walk.size; j += walk.step()) {
    count += 1;
    sum += x[walk.at(j)];
  }
  count = BlockSum(count);
  const float mean = BlockSum(sum) / count;
  for (unsigned j = walk.first(); j < walk.size; j += walk.step()) {
    const float offset = x[walk.at(j)] - mean;
    scatter += offset * offset;
  }
  scatter = BlockSum(scatter);
  if (threadIdx.x == 0) {
    parts[blockIdx.x * gridDim.y + blockIdx.y] = {count, mean, scatter};
  }
}

__global__ void JoinMoments(int channels, int part_count,
                            const BlockMoments* __restrict__ parts, float* mean,
                            float* variance, StoredStatistics stored) {
  const int c = blockIdx.x * kThreads + threadIdx.x;
  if (c >= channels) return;
  const BlockMoments* own = parts + c * part_count;
  double n = 0, sum = 0, scatter = 0;
  for (int p = 0; p < part_count; ++p) {
    n += own[p].count;
    sum += static_cast<double>(own[p].count) * own[p].mean;
  }
  const double average = sum / n;
  for (int p = 0; p < part_count; ++p) {
    const double offset = own[p].mean - average;
    scatter += own[p].scatter + own[p].count * offset * offset;
  }
  mean[c] = average;
  variance[c] = scatter / n;
  stored.mean[c] = stored.decay * stored.mean[c] + average;
  stored.variance[c] =
      stored.decay * stored.variance[c] + scatter / (n > 1 ? n - 1 : 1);
  if (c == 0) *stored.weight = stored.decay * *stored.weight + 1;
}

__global__ void Divide(int count, const float* sum, const float* weight,
                       float* mean) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) mean[i] = (*weight == 0 ? 0 : 1 / *weight) * sum[i];
}

__global__ void MapValues(ChannelLayout layout, ChannelMap map, const float* x,
                          float* z, float* y) {
  const Walk walk(layout);
  const Coefficients k(map, blockIdx.x);
  for (unsigned j = walk.first(); j < walk.size; j += walk.step()) {
    const unsigned i = walk.at(j);
    const float normal = (x[i] - k.mean) * k.gain, v = k.v(normal);
    if (z) z[i] = normal;
    y[i] = v > 0 ? v : k.slope * v + 0.f;  // The sum turns -0 into 0.
  }
}

__global__ void PartSums(ChannelLayout layout, ChannelMap map,
                         const float* __restrict__ z,
                         const float* __restrict__ dy,
                         BlockSums* __restrict__ parts) {
  const Walk walk(layout);
  const Coefficients k(map, blockIdx.x);
  float sum = 0, dot = 0;
  for (unsigned j = walk.first(); j < walk.size; j += walk.step()) {
    const unsigned i = walk.at(j);
    const float normal = z ? z[i] : 0, dv = k.dv(normal, dy[i]);
    sum += dv;
    dot += dv * normal;
  }
  sum = BlockSum(sum);
  dot = BlockSum(dot);
  if (threadIdx.x == 0) parts[blockIdx.x * gridDim.y + blockIdx.y] = {sum, dot};
}

/// `parts` is null when no sum is needed.
__global__ void Gradients(ChannelLayout layout, ChannelMap map, bool measured,
                          const BlockSums* parts, const float* z,
                          const float* dy, ChannelDiffs diffs) {
  const Walk walk(layout);
  const int c = blockIdx.x;
  float sum = 0, dot = 0;
  for (unsigned p = 0; parts && p < gridDim.y; ++p) {
    sum += parts[c * gridDim.y + p].dv;
    dot += parts[c * gridDim.y + p].dv_z;
  }
  if (walk.first() == 0) {
    if (diffs.scale) diffs.scale[c] += dot;
    if (diffs.bias) diffs.bias[c] += sum;
  }
  if (!diffs.x) return;
  const Coefficients k(map, c);
  const float mean_dv = measured ? sum / walk.size : 0;
  const float mean_dv_z = measured ? dot / walk.size : 0;
  for (unsigned j = walk.first(); j < walk.size; j += walk.step()) {
    const unsigned i = walk.at(j);
    const float normal = z ? z[i] : 0;
    diffs.x[i] = (k.dv(normal, dy[i]) - mean_dv - mean_dv_z * normal) *
                 (k.scale * k.gain);
  }
}

/// As many parameters as fit in a kernel's 4 KB of arguments.
struct SgdUpdates {
  static constexpr int kMost = 64;
  SgdUpdate each[kMost];
};
static_assert(sizeof(SgdUpdates) <= 4096);

__global__ void UpdateParameters(const SgdUpdates updates) {
  const SgdUpdate u = updates.each[blockIdx.y];
  const unsigned count = u.count;
  for (unsigned i = blockIdx.x * kThreads + threadIdx.x; i < count;
       i += gridDim.x * kThreads) {
    const float pull = u.decay != 0 ? u.decay * u.data[i] : 0;
    const float step =
        u.momentum * u.history[i] + u.rate * (u.diff_scale * u.diff[i] + pull);
    u.history[i] = step;
    u.diff[i] = step;
    u.data[i] -= step;
  }
}

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), dim3 grid, Arguments... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = kThreads;
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA could not start an engine: ") +
                             cudaGetErrorString(error));
  }
}

dim3 GridFor(int count) { return dim3((count - 1) / kThreads + 1); }

/// Enough blocks to fill a card, with some values for each thread, and never
/// a block with none.
dim3 GridFor(ChannelLayout layout) {
  const int64_t parts = std::min<int64_t>(layout.per_channel() / (4 * kThreads),
                                          4096 / layout.channels);
  return dim3(layout.channels, std::clamp<int64_t>(parts, 1, 64));
}

template <typename T>
T* PartsFor(dim3 grid) {
  return static_cast<T*>(GpuScratch(sizeof(T) * grid.x * grid.y));
}

class CudaDevice : public Device {
 public:
  std::unique_ptr<Convolver> MakeConvolver(
      const ConvShape& shape) const override {
    return MakeCudnnConvolver(shape);
  }

  void Measure(ChannelLayout layout, const float* x, float* mean,
               float* variance, StoredStatistics stored) const override {
    if (layout.count() == 0) return;
    const dim3 grid = GridFor(layout);
    BlockMoments* parts = PartsFor<BlockMoments>(grid);
    Launch(PartMoments, grid, layout, x, parts);
    Launch(JoinMoments, GridFor(layout.channels), layout.channels,
           static_cast<int>(grid.y), parts, mean, variance, stored);
  }

  void Average(int count, const float* sum, const float* weight,
               float* mean) const override {
    Launch(Divide, GridFor(count), count, sum, weight, mean);
  }

  void Map(ChannelLayout layout, const ChannelMap& map, const float* x,
           float* z, float* y) const override {
    if (layout.count() == 0) return;
    Launch(MapValues, GridFor(layout), layout, map, x, z, y);
  }

  void MapBackward(ChannelLayout layout, const ChannelMap& map, bool measured,
                   const float* z, const float* dy,
                   ChannelDiffs diffs) const override {
    if (layout.count() == 0) return;
    const dim3 grid = GridFor(layout);
    BlockSums* parts = nullptr;
    if (measured || diffs.scale || diffs.bias) {
      parts = PartsFor<BlockSums>(grid);
      Launch(PartSums, grid, layout, map, z, dy, parts);
    }
    Launch(Gradients, grid, layout, map, measured, parts, z, dy, diffs);
  }

  void Update(const std::vector<SgdUpdate>& updates) const override {
    for (size_t first = 0; first < updates.size(); first += SgdUpdates::kMost) {
      SgdUpdates some{};
      const unsigned count =
          std::min<size_t>(SgdUpdates::kMost, updates.size() - first);
      std::copy_n(&updates[first], count, some.each);
      int largest = 0;
      for (const SgdUpdate& u : some.each) largest = std::max(largest, u.count);
      const int blocks = std::clamp(largest / (8 * kThreads), 1, 512);
      Launch(UpdateParameters, dim3(blocks, count), some);
    }
  }
};

}  // namespace

const Device& GpuDevice() {
  static const CudaDevice device;
  return device;
}

}  // namespace caffe::engines
