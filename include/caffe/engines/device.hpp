// The work that the engines do on either device, behind one interface, so that
// the layers that call it are written once.

#ifndef CAFFE_ENGINES_DEVICE_HPP_
#define CAFFE_ENGINES_DEVICE_HPP_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "caffe/engines/convolver.hpp"

namespace caffe::engines {

/// An array of shape (outer, channels, inner).
struct ChannelLayout {
  int outer, channels, inner;

  int64_t per_channel() const { return int64_t{outer} * inner; }
  int64_t count() const { return per_channel() * channels; }
};

/// BatchNorm, Scale and ReLU as one function of each value, by channel:
///
///     z = (x - mean) / sqrt(variance + eps)
///     v = scale z + bias
///     y = v > 0 ? v : slope v
///
/// A null array leaves its step out, as does a slope of 1.
struct ChannelMap {
  const float *mean = nullptr, *variance = nullptr;
  float eps = 0;
  const float *scale = nullptr, *bias = nullptr;
  float slope = 1;
};

/// Where a ChannelMap's gradients go. Each may be null.
struct ChannelDiffs {
  float* x = nullptr;                       ///< Overwritten.
  float *scale = nullptr, *bias = nullptr;  ///< Added to.
};

/// BatchNorm's blobs: decayed sums of its statistics, and their total weight.
struct StoredStatistics {
  float *mean, *variance, *weight;
  float decay;
};

/// One parameter's step:
///
///     history = momentum history + rate (diff_scale diff + decay data)
///     diff = history
///     data -= history
struct SgdUpdate {
  float *data, *diff, *history;
  int count;
  float momentum, rate, diff_scale, decay;
};

/// All pointers are to this device's memory. Sums have a fixed order.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::unique_ptr<Convolver> MakeConvolver(
      const ConvShape& shape) const = 0;

  /// Writes the batch's mean and variance, and adds them to the stored ones.
  virtual void Measure(ChannelLayout layout, const float* x, float* mean,
                       float* variance, StoredStatistics stored) const = 0;

  /// mean = sum / weight, or 0 if the weight is 0.
  virtual void Average(int count, const float* sum, const float* weight,
                       float* mean) const = 0;

  /// Writes y, which may be x, and z unless that is null.
  virtual void Map(ChannelLayout layout, const ChannelMap& map, const float* x,
                   float* z, float* y) const = 0;

  /// With `measured`, the mean and variance are functions of x. `z` may be null
  /// where no result depends on it. `diffs.x` may be dy.
  virtual void MapBackward(ChannelLayout layout, const ChannelMap& map,
                           bool measured, const float* z, const float* dy,
                           ChannelDiffs diffs) const = 0;

  virtual void Update(const std::vector<SgdUpdate>& updates) const = 0;
};

const Device& CpuDevice();

// The rest is in GPU builds only.
const Device& GpuDevice();
std::unique_ptr<Convolver> MakeCudnnConvolver(const ConvShape& shape);

/// Memory on the current card that all this thread's layers share. It is good
/// until the next call.
void* GpuScratch(size_t size);

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_DEVICE_HPP_
