// The work that the engine does on either device, behind one interface, so that
// the plan and its operations are written once. Nothing here knows of Caffe.

#ifndef CAFFE_ENGINE_DEVICE_HPP_
#define CAFFE_ENGINE_DEVICE_HPP_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "caffe/engine/convolver.hpp"
#include "caffe/engine/memory_pool.hpp"
#include "kernels/activations.hpp"

namespace caffe::engine {

/// Images with their channels last: an array of shape (outer, channels).
struct ChannelLayout {
  int outer, channels;
  Type type = Type::kFloat;

  int64_t count() const { return int64_t{outer} * channels; }
};

/// BatchNorm, Scale, a sum and an activation as one function of each value:
///
///     v = scale (x - mean) / sqrt(variance + eps) + bias + addend
///     y = activation(v)
///
/// The arrays go by channel. A null one leaves its step out.
struct ChannelMap {
  const float *mean = nullptr, *variance = nullptr;
  const float *scale = nullptr, *bias = nullptr;
  const float* slopes = nullptr;  ///< A PReLU's, in place of `activation.a`.
  kernels::Activation activation;
  float eps = 0;
};

/// One channel of a ChannelMap: v = gain (x - mean) + bias.
struct Coefficients {
  KERNELS_HOST_DEVICE KERNELS_INLINED Coefficients(const ChannelMap& map, int c)
      : mean(map.mean ? map.mean[c] : 0),
        inverse_deviation(map.variance ? 1 / sqrtf(map.variance[c] + map.eps)
                                       : 1),
        gain((map.scale ? map.scale[c] : 1) * inverse_deviation),
        bias(map.bias ? map.bias[c] : 0),
        slope(map.slopes ? map.slopes[c] : map.activation.a) {}

  float mean, inverse_deviation, gain, bias, slope;
};

/// Where a ChannelMap's gradients go. Each may be null.
struct ChannelDiffs {
  void* x = nullptr;  ///< Overwritten. The others are added to.
  float *scale = nullptr, *bias = nullptr, *slopes = nullptr;
  /// The output, if the ReLU's mask is to come from there, as after a sum.
  const void* y = nullptr;
  /// Takes the gradient at v. It is needed with `y`, and for any activation but
  /// a ReLU.
  void* v = nullptr;
};

/// BatchNorm's blobs: decayed sums of its statistics, and their total weight.
struct RunningStatistics {
  float *mean = nullptr, *variance = nullptr, *weight = nullptr;
  double decay = 0;

  /// Adds a batch of n values, unless the arrays are null.
  KERNELS_HOST_DEVICE void Add(int c, double n, double average,
                               double scatter) const {
    if (!mean) return;
    mean[c] = decay * mean[c] + average;
    variance[c] = decay * variance[c] + scatter / (n > 1 ? n - 1 : 1);
    if (c == 0) *weight = decay * *weight + 1;
  }
};

struct Range {
  int begin, end;
};

/// How a pooling window moves along one axis.
struct PoolingAxis {
  int in, out, kernel, stride, pad;

  KERNELS_HOST_DEVICE int Corner(int output) const {
    return output * stride - pad;
  }
  /// May be empty, where the stride is above the kernel.
  KERNELS_HOST_DEVICE Range Inputs(int output) const {
    const int begin = Corner(output), end = begin + kernel;
    return {begin > 0 ? begin : 0, end < in ? end : in};
  }
  KERNELS_HOST_DEVICE Range Outputs(int input) const {
    const int at = input + pad, end = at / stride + 1;
    return {at < kernel ? 0 : (at - kernel) / stride + 1,
            end < out ? end : out};
  }
  /// Caffe's average counts the padding too.
  KERNELS_HOST_DEVICE int Divisor(int output) const {
    const int left = in + pad - Corner(output);
    return left < 1 ? 1 : left < kernel ? left : kernel;
  }
};

/// A maximum's place in its window. Of equal values the first wins.
using Argmax = uint16_t;
constexpr int kNoArgmax = UINT16_MAX;

/// Pooling, with the channels last.
struct PoolingShape {
  enum Kind { kMaximum, kAverage } kind;
  int images, channels;
  PoolingAxis rows, columns;
  Type type;

  /// The place of input (h, w) in the window of output (i, j).
  KERNELS_HOST_DEVICE int Place(int i, int j, int h, int w) const {
    return (h - rows.Corner(i)) * columns.kernel + w - columns.Corner(j);
  }
  KERNELS_HOST_DEVICE float Share(int i, int j) const {
    return 1.f / (rows.Divisor(i) * columns.Divisor(j));
  }
};

/// A run of dense matrices, each to be transposed. With one row, that is a
/// copy.
struct Transposition {
  int matrices, rows, columns;
  Type from, to;
  int adds = false;  ///< To what is there. Only on a GPU.
};

/// All pointers are to this device's memory. Sums have a fixed order.
class Device {
 public:
  explicit Device(std::function<Memory(size_t)> allocate)
      : pool(std::move(allocate)) {}
  virtual ~Device() = default;

  virtual bool has_bfloat() const = 0;
  /// Whether its convolvers take packed shapes, for inference.
  virtual bool packs_weights() const = 0;
  /// Whether to run a Map again for the backward pass, and not save its result.
  virtual bool recomputes_maps() const = 0;

  /// A device may hold work back until Submit. Discard drops that work.
  virtual void Submit() {}
  virtual void Discard() {}

  /// A shape that the device cannot convolve is left to Caffe's own layer.
  virtual bool CanConvolve(const ConvShape& shape) = 0;
  virtual std::unique_ptr<Convolver> MakeConvolver(const ConvShape& shape) = 0;

  virtual void Transpose(Transposition shape, const void* from, void* to) = 0;

  /// Copies `width` values of each row. Pitches are in values too.
  virtual void CopyRows(Type type, int rows, int width, const void* from,
                        int from_pitch, void* to, int to_pitch) = 0;

  /// Writes the batch's mean and variance, and adds them to the stored ones.
  virtual void BatchStatistics(ChannelLayout layout, const void* x, float* mean,
                               float* variance, RunningStatistics stored) = 0;

  /// Writes the stored mean and variance, or zeros if they have no weight.
  virtual void ReadStatistics(int channels, const float* means,
                              const float* variances, const float* weight,
                              float* mean, float* variance) = 0;

  /// `addend` may be null, and y may be either input.
  virtual void Map(ChannelLayout layout, const ChannelMap& map, const void* x,
                   const void* addend, void* y) = 0;

  /// With `measured`, the mean and variance are functions of x. `diffs.x` may
  /// be x or dy, and `diffs.v` may be dy or `diffs.x`.
  virtual void MapBackward(ChannelLayout layout, const ChannelMap& map,
                           bool measured, const void* x, const void* dy,
                           ChannelDiffs diffs) = 0;

  /// An empty window gives 0. `argmax`, shaped as y, may be null.
  virtual void PoolingForward(const PoolingShape& shape, const void* x, void* y,
                              Argmax* argmax) = 0;
  virtual void PoolingBackward(const PoolingShape& shape, const void* dy,
                               const Argmax* argmax, void* dx) = 0;

  MemoryPool pool;
};

std::unique_ptr<Device> MakeCpuDevice();

/// In GPU builds. With `graphs`, the work is replayed as CUDA graphs.
std::unique_ptr<Device> MakeGpuDevice(bool graphs);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_DEVICE_HPP_
