// The per-channel kernels on the CPU.
//
// An array is read as lines of whole pixels, long enough to fill the vectors
// however few the channels are. Position j of every line belongs to the same
// channel, so a kernel spreads its coefficients into lanes once, runs plain
// vector loops, and folds its lanes of sums at the end.

#include <omp.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "caffe/engine/cpu/cpu_device.hpp"
#include "caffe/engine/cpu/vector_kernels.hpp"
#include "caffe/system/host_memory.hpp"
#include "kernels/compiler.hpp"
#include "kernels/shares.hpp"

namespace caffe::engine {

using kernels::ShareStart;

namespace {

using Lanes = Lines::Lanes;
constexpr int kSums = std::tuple_size_v<Sums>;

KERNELS_SIMD_CLONES void SpreadMap(const ChannelMap map, int channels,
                                   const Lanes lanes) {
#pragma omp simd
  for (int c = 0; c < channels; ++c) {
    const Coefficients k(map, c);
    lanes.mean[c] = k.mean;
    lanes.gain[c] = k.gain;
    lanes.bias[c] = k.bias;
    lanes.slope[c] = k.slope;
  }
}

template <typename T>
KERNELS_SIMD_CLONES void AddLanes(int size, const T* lanes, double* sums) {
#pragma omp simd
  for (int j = 0; j < size; ++j) sums[j] += lanes[j];
}

/// How an array is shared among the threads.
class Sweep {
 public:
  Sweep(ChannelLayout layout, const ChannelMap& map)
      : type_(layout.type),
        activation_(map.activation),
        count_(layout.count()),
        channels_(layout.channels),
        width_(Width(channels_)),
        shares_(count_ < kWorthThreads ? 1 : omp_get_max_threads()) {
    const auto a = HostScratch(std::vector(6, sizeof(float) * width_));
    lanes = {a[0], a[1], a[2], a[3], a[4], a[5]};
    SpreadMap(map, channels_, lanes);
    std::fill_n(lanes.offset, width_, 0.f);
    std::fill_n(lanes.tilt, width_, 0.f);
    for (float* lane : {a[0], a[1], a[2], a[3]}) Repeat(lane);
  }

  /// Fills a line from its first pixel.
  void Repeat(float* lane) const {
    for (int filled = channels_; filled < width_; filled *= 2) {
      std::copy_n(lane, std::min(filled, width_ - filled), lane + filled);
    }
  }

  template <typename Body>
  void Run(const Body& body) const {
    ParallelFor(shares_, count_, [&](int i) { body(Share(i)); });
  }

  /// Runs body(lines, sums), which adds to lanes of sums. Returns sum k of
  /// channel c at k * channels + c. Floats hold only a few lines' worth.
  template <typename Body>
  std::vector<double> Sum(const Body& body) const {
    constexpr int64_t kLinesInFloats = 128;
    const int size = kSums * width_;
    // Each share has lanes of doubles, and after them lanes of floats.
    thread_local Scratch scratch;
    const auto parts = scratch.Arrays(
        std::vector(shares_, (sizeof(double) + sizeof(float)) * size + 1024));
    const auto doubles = [&](int i) {
      return reinterpret_cast<double*>(parts[i]);
    };
    ParallelFor(shares_, count_, [&](int64_t i) {
      const Lines share = Share(i);
      float* own = parts[i] + 2 * size;
      std::fill_n(doubles(i), size, 0.0);
      const int64_t step = kLinesInFloats * width_;
      // From the end, which the pass before has left in the cache. The pass
      // after then finds the start there.
      for (int64_t k = CeilDiv(share.end - share.begin, step); k-- > 0;) {
        const int64_t at = share.begin + k * step;
        std::fill_n(own, size, 0.f);
        body(Lines{type_, at, std::min(at + step, share.end), width_, lanes,
                   activation_},
             Sums{own, own + width_, own + 2 * width_});
        AddLanes(size, own, doubles(i));
      }
      for (double* line = doubles(i); line < doubles(i) + size;
           line += width_) {
        for (int j = channels_; j < width_; j += channels_) {
          AddLanes(channels_, line + j, line);
        }
      }
    });
    std::vector<double> totals(kSums * channels_);
    for (int i = 0; i < shares_; ++i) {
      for (int k = 0; k < kSums; ++k) {
        AddLanes(channels_, doubles(i) + k * width_, &totals[k * channels_]);
      }
    }
    return totals;
  }

  Lanes lanes;

 private:
  static int Width(int channels) {
    constexpr int kLong = 256, kVector = 32;
    if (channels >= kLong && channels % (kVector / 2) == 0) return channels;
    const int whole = std::lcm(channels, kVector);
    const int unit = whole <= 8 * kLong ? whole : channels;
    return CeilDiv(kLong, unit) * unit;
  }

  Lines Share(int i) const {
    const int64_t lines = CeilDiv(count_, width_);
    return {type_,
            ShareStart(lines, shares_, i) * width_,
            std::min(ShareStart(lines, shares_, i + 1) * width_, count_),
            width_,
            lanes,
            activation_};
  }

  Type type_;
  kernels::Activation activation_;
  int64_t count_;
  int channels_, width_, shares_;
};

template <typename T>
void BatchStatisticsAs(ChannelLayout layout, const T* x, float* mean,
                       float* variance, RunningStatistics stored) {
  // E(x^2) - E(x)^2 cancels, unless x is measured from somewhere near its mean.
  constexpr int kSamples = 8;
  const int channels = layout.channels;
  std::fill_n(mean, channels, 0.f);
  for (int64_t i = 0; i < kSamples; ++i) {
    const T* pixel = x + (i * 40503 + 17) % layout.outer * channels;
    for (int c = 0; c < channels; ++c) mean[c] += Load(pixel[c]) / kSamples;
  }
  const Sweep sweep(layout, {mean});
  const std::vector<double> totals = sweep.Sum(
      [&](Lines lines, Sums sums) { Kernels().moments(lines, x, sums); });
  const double n = layout.outer;
  for (int c = 0; c < channels; ++c) {
    const double shift = totals[c] / n, average = mean[c] + shift;
    const double scatter =
        std::max(totals[channels + c] - shift * totals[c], 0.0);
    mean[c] = average;
    variance[c] = scatter / n;
    stored.Add(c, n, average, scatter);
  }
}

}  // namespace

void CpuDevice::MapBackward(ChannelLayout layout, const ChannelMap& map,
                            bool measured, const void* x, const void* dy,
                            ChannelDiffs diffs) {
  const Sweep sweep(layout, map);
  const Lanes& lanes = sweep.lanes;
  void *dx = diffs.x, *dv = diffs.v;
  if (measured || diffs.scale || diffs.bias || diffs.slopes || dv) {
    const bool at_once = dx && !measured && !dv;
    const Lines::Written written = diffs.y   ? Lines::kDvByOutput
                                   : dv      ? Lines::kDv
                                   : at_once ? Lines::kDx
                                             : Lines::kNothing;
    const std::vector<double> totals = sweep.Sum([&](Lines lines, Sums sums) {
      Kernels().gradients(lines, x, diffs.y, dy, sums, written, dv ? dv : dx);
    });
    for (int c = 0, channels = layout.channels; c < channels; ++c) {
      const Coefficients k(map, c);
      const double dot = totals[channels + c] * k.inverse_deviation;
      if (diffs.bias) diffs.bias[c] += totals[c];
      if (diffs.scale) diffs.scale[c] += dot;
      if (diffs.slopes) diffs.slopes[c] += totals[2 * channels + c];
      if (dv) lanes.slope[c] = 1;
      if (!measured) continue;
      lanes.offset[c] = k.gain * totals[c] / layout.outer;
      lanes.tilt[c] = k.gain * k.inverse_deviation * dot / layout.outer;
    }
    if (at_once) return;
    for (float* lane : {lanes.slope, lanes.offset, lanes.tilt})
      sweep.Repeat(lane);
  }
  if (!dx || (dx == dv && !map.mean && !map.scale)) return;
  sweep.Run([&](Lines lines) {
    Kernels().gradients(lines, x, nullptr, dv ? dv : dy, {}, Lines::kDx, dx);
  });
}

void CpuDevice::BatchStatistics(ChannelLayout layout, const void* x,
                                float* mean, float* variance,
                                RunningStatistics stored) {
  WithType(layout.type, [&](auto type) {
    using T = decltype(type);
    BatchStatisticsAs(layout, static_cast<const T*>(x), mean, variance, stored);
  });
}

void CpuDevice::ReadStatistics(int channels, const float* means,
                               const float* variances, const float* weight,
                               float* mean, float* variance) {
  const float factor = *weight == 0 ? 0 : 1 / *weight;
  for (int c = 0; c < channels; ++c) {
    mean[c] = factor * means[c];
    variance[c] = factor * variances[c];
  }
}

void MapOnCpu(ChannelLayout layout, const ChannelMap& map, const void* x,
              const void* addend, void* y) {
  Sweep(layout, map).Run([&](Lines lines) {
    Kernels().map(lines, x, addend, y);
  });
}

}  // namespace caffe::engine
