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
#include "caffe/system/host_memory.hpp"
#include "kernels/compiler.hpp"
#include "kernels/shares.hpp"

namespace caffe::engine {

using kernels::ShareStart;

namespace {

/// Values from `begin` to `end`, in lines of `width`. The last may be shorter.
struct Lines {
  int64_t begin, end;
  int width;

  /// Calls body(start, lanes, lines as a constant). Several lines at once share
  /// the loads of the coefficients and the stores of the sums.
  template <typename Body>
  KERNELS_INLINE void ForEachGroup(const Body& body) const {
    int64_t at = begin;
    for (; at + 4 * width <= end; at += 4 * width) {
      body(at, width, std::integral_constant<int, 4>());
    }
    for (; at < end; at += width) {
      body(at, std::min<int64_t>(width, end - at),
           std::integral_constant<int, 1>());
    }
  }
};

/// dx = gain dv - offset - tilt (x - mean), and the rest as in Coefficients.
struct Lanes {
  float *mean, *gain, *bias, *slope, *offset, *tilt;
  float b;  ///< The activation's second setting. Its first is the slope.
};

constexpr int kSums = 3;
using Sums = std::array<float*, kSums>;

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

KERNELS_SIMD_CLONES void AddLanes(int size, const float* lanes, double* sums) {
  for (int j = 0; j < size; ++j) sums[j] += lanes[j];
}

/// How an array is shared among the threads.
class Sweep {
 public:
  Sweep(ChannelLayout layout, const ChannelMap& map)
      : count_(layout.count()),
        channels_(layout.channels),
        width_(Width(channels_)),
        shares_(count_ < kWorthThreads ? 1 : omp_get_max_threads()) {
    const auto a = HostScratch(std::vector(6, sizeof(float) * width_));
    lanes = {a[0], a[1], a[2], a[3], a[4], a[5], map.activation.b};
    SpreadMap(map, channels_, lanes);
    std::fill_n(lanes.offset, width_, 0.f);
    std::fill_n(lanes.tilt, width_, 0.f);
    for (float* lane : {a[0], a[1], a[2], a[3]}) Repeat(lane);
  }

  /// Fills a line from its first pixel.
  void Repeat(float* lane) const {
    for (int j = channels_; j < width_; ++j) lane[j] = lane[j - channels_];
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
    std::vector<double> parts(int64_t{shares_} * size);
    thread_local Scratch scratch;
    const auto floats =
        scratch.Arrays(std::vector(shares_, sizeof(float) * size + 1024));
    ParallelFor(shares_, count_, [&](int64_t i) {
      const Lines share = Share(i);
      float* own = floats[i];
      const int64_t step = kLinesInFloats * width_;
      // From the end, which the pass before has left in the cache. The pass
      // after then finds the start there.
      for (int64_t k = CeilDiv(share.end - share.begin, step); k-- > 0;) {
        const int64_t at = share.begin + k * step;
        std::fill_n(own, size, 0.f);
        body(Lines{at, std::min(at + step, share.end), width_},
             Sums{own, own + width_, own + 2 * width_});
        AddLanes(size, own, &parts[i * size]);
      }
    });
    std::vector<double> totals(kSums * channels_);
    for (int64_t line = 0; line < shares_ * kSums; ++line) {
      double* total = &totals[line % kSums * channels_];
      for (int j = 0; j < width_; j += channels_) {
        const double* part = &parts[line * width_ + j];
        for (int c = 0; c < channels_; ++c) total[c] += part[c];
      }
    }
    return totals;
  }

  Lanes lanes;

 private:
  static int Width(int channels) {
    constexpr int kLong = 256, kVector = 32;
    if (channels >= kLong) return channels;
    const int whole = std::lcm(channels, kVector);
    const int unit = whole <= 4 * kLong ? whole : channels;
    return CeilDiv(kLong, unit) * unit;
  }

  Lines Share(int i) const {
    const int64_t lines = CeilDiv(count_, width_);
    return {ShareStart(lines, shares_, i) * width_,
            std::min(ShareStart(lines, shares_, i + 1) * width_, count_),
            width_};
  }

  int64_t count_;
  int channels_, width_, shares_;
};

/// Sums x - mean and its square.
template <typename T>
KERNELS_SIMD_CLONES void Moments(const Lines lines, const float* mean,
                                 const T* x, const Sums sums) {
  float *all = sums[0], *all_squares = sums[1];
  const int64_t width = lines.width;
  lines.ForEachGroup([=](int64_t at, int size, auto count) KERNELS_INLINED {
#pragma GCC ivdep
    for (int j = 0; j < size; ++j) {
      float sum = all[j], squares = all_squares[j];
      for (int line = 0; line < count(); ++line) {
        const float offset = Load(x[at + line * width + j]) - mean[j];
        sum += offset;
        squares += offset * offset;
      }
      all[j] = sum;
      all_squares[j] = squares;
    }
  });
}

template <typename T, typename F, bool kAdds>
KERNELS_SIMD_CLONES void MapLines(const Lines lines, const Lanes k, const T* x,
                                  const T* addend, T* y) {
  for (int64_t at = lines.begin; at < lines.end; at += lines.width) {
    const int size = std::min<int64_t>(lines.width, lines.end - at);
#pragma omp simd
    for (int j = 0; j < size; ++j) {
      float v = (Load(x[at + j]) - k.mean[j]) * k.gain[j] + k.bias[j];
      if (kAdds) v += Load(addend[at + j]);
      Store(F::Value(v, {0, k.slope[j], k.b}), y[at + j]);
    }
  }
}

using kernels::activations::ReLU;

enum Written { kNothing, kDx, kDv, kDvByOutput };

/// Sums dv, dv (x - mean) and the slope's gradient. Only the last reads y.
template <typename T, bool kSum, Written kWritten, typename F = ReLU>
KERNELS_SIMD_CLONES void Gradients(const Lines lines, const Lanes k, const T* x,
                                   const T* y, const T* dy, const Sums sums,
                                   T* out) {
  float *all = sums[0], *dots = sums[1], *slope_diffs = sums[2];
  const int64_t width = lines.width;
  lines.ForEachGroup([=](int64_t at, int size, auto count) KERNELS_INLINED {
#pragma GCC ivdep
    for (int j = 0; j < size; ++j) {
      const float mean = k.mean[j], gain = k.gain[j], bias = k.bias[j];
      const float slope = k.slope[j], offset = k.offset[j], tilt = k.tilt[j];
      float sum = -0.f, dot = -0.f, slope_diff = -0.f;
#pragma GCC unroll 4
      for (int line = 0; line < count(); ++line) {
        const int64_t i = at + line * width + j;
        const float centered = Load(x[i]) - mean;
        const float v =
            kWritten == kDvByOutput ? Load(y[i]) : centered * gain + bias;
        const float diff = Load(dy[i]),
                    dv = diff * F::Slope(v, {0, slope, k.b});
        sum += dv;
        dot += dv * centered;
        slope_diff += diff * (v > 0 ? 0 : v);
        const float dx = gain * dv - (kSum ? 0 : offset + tilt * centered);
        if (kWritten != kNothing) Store(kWritten == kDx ? dx : dv, out[i]);
      }
      if (!kSum) continue;
      all[j] += sum;
      dots[j] += dot;
      slope_diffs[j] += slope_diff;
    }
  });
}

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
  const std::vector<double> totals = sweep.Sum([&](Lines lines, Sums sums) {
    Moments(lines, sweep.lanes.mean, x, sums);
  });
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

template <typename T>
void MapBackwardAs(ChannelLayout layout, const ChannelMap& map, bool measured,
                   const T* x, const T* dy, ChannelDiffs diffs) {
  const Sweep sweep(layout, map);
  const Lanes& lanes = sweep.lanes;
  T* dx = static_cast<T*>(diffs.x);
  T* dv = static_cast<T*>(diffs.v);
  const T* y = static_cast<const T*>(diffs.y);
  if (measured || diffs.scale || diffs.bias || diffs.slopes || dv) {
    const bool at_once = dx && !measured && !dv;
    const std::vector<double> totals = sweep.Sum([&](Lines lines, Sums sums) {
      if (dv && !y) {
        return kernels::WithActivation(map.activation.row, [&](auto f) {
          Gradients<T, true, kDv, decltype(f)>(lines, lanes, x, y, dy, sums,
                                               dv);
        });
      }
      dv ? Gradients<T, true, kDvByOutput>(lines, lanes, x, y, dy, sums, dv)
      : at_once
          ? Gradients<T, true, kDx>(lines, lanes, x, y, dy, sums, dx)
          : Gradients<T, true, kNothing>(lines, lanes, x, y, dy, sums, dx);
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
    Gradients<T, false, kDx>(lines, lanes, x, y, dv ? dv : dy, {}, dx);
  });
}

}  // namespace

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

void CpuDevice::Map(ChannelLayout layout, const ChannelMap& map, const void* x,
                    const void* addend, void* y) {
  const Sweep sweep(layout, map);
  WithType(layout.type, [&](auto type) {
    using T = decltype(type);
    const T *in = static_cast<const T*>(x),
            *more = static_cast<const T*>(addend);
    T* out = static_cast<T*>(y);
    sweep.Run([&](Lines lines) {
      if (more)
        return MapLines<T, ReLU, true>(lines, sweep.lanes, in, more, out);
      kernels::WithActivation(map.activation.row, [&](auto f) {
        MapLines<T, decltype(f), false>(lines, sweep.lanes, in, more, out);
      });
    });
  });
}

void CpuDevice::MapBackward(ChannelLayout layout, const ChannelMap& map,
                            bool measured, const void* x, const void* dy,
                            ChannelDiffs diffs) {
  WithType(layout.type, [&](auto type) {
    using T = decltype(type);
    MapBackwardAs(layout, map, measured, static_cast<const T*>(x),
                  static_cast<const T*>(dy), diffs);
  });
}

}  // namespace caffe::engine
