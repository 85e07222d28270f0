// How the per-channel layers walk a blob on the CPU.
//
// A tile is a run of neighbouring channels in one slice of the batch, read as
// rows of up to kLanes contiguous values. Position j of every row belongs to
// the same channel, so a kernel spreads its coefficients into lanes once, runs
// plain vector loops over the rows, and folds its lanes of sums at the end.
// That is as fast on 4 x 4 planes as on large ones. Threads take the slices as
// they do in the convolution, so each finds its images in its own cache.

#ifndef CAFFE_ENGINES_CHANNEL_TILES_HPP_
#define CAFFE_ENGINES_CHANNEL_TILES_HPP_

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "caffe/engines/device.hpp"
#include "caffe/engines/parallel.hpp"

namespace caffe::engines {

/// How the batch is shared among the threads.
struct Slices {
  // A slice needs a few images to repay spreading and folding.
  explicit Slices(ChannelLayout layout)
      : batch(layout.outer),
        count(std::clamp(batch / 4, 1, omp_get_max_threads())) {}

  int first_image(int64_t slice) const { return slice * batch / count; }
  int images(int slice) const {
    return first_image(slice + 1) - first_image(slice);
  }

  int batch, count;
};

/// A sum for each channel, kept by slice so that it adds up in a fixed order.
class ChannelSums {
 public:
  explicit ChannelSums(ChannelLayout layout)
      : channels_(layout.channels), parts_(Slices(layout).count * channels_) {}

  double& part(int slice, int c) { return parts_[slice * channels_ + c]; }

  double total(int c) const {
    double sum = 0;
    for (size_t i = c; i < parts_.size(); i += channels_) sum += parts_[i];
    return sum;
  }

  void AddTo(float* sums) const {
    for (size_t c = 0; c < channels_; ++c) sums[c] += total(c);
  }

 private:
  size_t channels_;
  std::vector<double> parts_;
};

/// ReLU as Caffe writes it, so that a NaN passes through.
CAFFE_INLINE float Rectified(float x, float slope) {
  return (x < 0 ? 0 : x) + slope * (x > 0 ? 0 : x);
}

constexpr int kLanes = 1024;

struct alignas(64) Lanes {
  float& operator[](int j) { return values[j]; }
  float values[kLanes];
};

class Tile {
 public:
  struct Row {
    int64_t start;
    int size;
  };

  Tile(ChannelLayout layout, Slices slices, int slice, int first_channel,
       int last_channel)
      : layout_(layout),
        slice_(slice),
        first_image_(slices.first_image(slice)),
        images_(slices.images(slice)),
        first_(first_channel),
        last_(last_channel),
        width_((last_ - first_) * layout.inner),
        pieces_(CeilDiv(width_, kLanes)),
        lanes_per_channel_(std::min(layout.inner, kLanes)) {}

  int slice() const { return slice_; }
  int64_t per_channel() const { return int64_t{images_} * layout_.inner; }
  int rows() const { return images_ * pieces_; }

  CAFFE_INLINE Row row(int r) const {
    const int64_t image = first_image_ + r / pieces_;
    const int offset = r % pieces_ * kLanes;
    return {(image * layout_.channels + first_) * layout_.inner + offset,
            std::min(kLanes, width_ - offset)};
  }

  /// Sets the lanes of each channel c to value(c).
  template <typename Value>
  CAFFE_INLINE void Spread(Lanes& lanes, const Value& value) const {
    for (int c = first_; c < last_; ++c) {
      const float own = value(c);
      float* out = &lanes[(c - first_) * lanes_per_channel_];
      for (int j = 0; j < lanes_per_channel_; ++j) out[j] = own;
    }
  }

  /// Sums the lanes of each channel into this slice's part of `sums`.
  CAFFE_INLINE void Fold(Lanes& lanes, ChannelSums* sums) const {
    constexpr int kWays = 8;
    for (int c = first_; c < last_; ++c) {
      const float* own = &lanes[(c - first_) * lanes_per_channel_];
      double ways[kWays] = {}, sum = 0;
      int j = 0;
      for (; j + kWays <= lanes_per_channel_; j += kWays) {
        for (int k = 0; k < kWays; ++k) ways[k] += own[j + k];
      }
      for (; j < lanes_per_channel_; ++j) sum += own[j];
      for (const double way : ways) sum += way;
      sums->part(slice_, c) = sum;
    }
  }

 private:
  ChannelLayout layout_;
  int slice_, first_image_, images_, first_, last_;
  int width_, pieces_, lanes_per_channel_;
};

/// Calls kernel(tile, arguments...) on tiles that cover the array, in parallel.
template <typename Kernel, typename... Arguments>
void ForEachTile(ChannelLayout layout, Kernel kernel,
                 const Arguments&... arguments) {
  if (layout.count() == 0) return;
  const int step = std::max(kLanes / layout.inner, 1);
  const int runs = CeilDiv(layout.channels, step);
  const Slices slices(layout);
  ParallelFor(int64_t{runs} * slices.count, layout.count(), [&](int64_t i) {
    const int first = i % runs * step;
    const int last = std::min(first + step, layout.channels);
    kernel(Tile(layout, slices, i / runs, first, last), arguments...);
  });
}

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_CHANNEL_TILES_HPP_
