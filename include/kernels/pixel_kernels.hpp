// Row kernels (kernels/rows.hpp) over the channels of each pixel: LayerNorm,
// and the gate of squeeze-and-excite. A row is a block of one image's pixels. A
// sum over pixels leaves a part for each block, and SumParts adds those in
// order.

#ifndef KERNELS_PIXEL_KERNELS_HPP_
#define KERNELS_PIXEL_KERNELS_HPP_

#include <cmath>
#include <type_traits>

#include "kernels/bfloat.hpp"

namespace kernels {

/// An array of (images, pixels, channels), or else (images, channels, pixels).
struct Pixels {
  static constexpr int kBlock = 64;
  int images, pixels, channels;
  bool channels_last = true;

  KERNELS_HOST_DEVICE int blocks() const {
    return (pixels + kBlock - 1) / kBlock;
  }
  int rows() const { return images * blocks(); }
  int width() const { return (pixels < kBlock ? pixels : kBlock) * channels; }

  /// Calls body(the pixel's first index, the stride of its channels).
  template <typename Body>
  KERNELS_HOST_DEVICE void ForEachPixel(int row, const Body& body) const {
    const long image = long{row / blocks()} * pixels * channels;
    const int first = row % blocks() * kBlock;
    for (long p = first; p < first + kBlock && p < pixels; ++p) {
      if (channels_last) {
        body(image + p * channels, std::integral_constant<long, 1>());
      } else {
        body(image + p, long{pixels});
      }
    }
  }
};

/// Without `dy`: out = scale (x - mean) / sqrt(variance + eps) + bias. With it,
/// out is x's gradient, and `parts` takes the scale's and the bias's.
template <typename T>
struct LayerNormRows {
  using R = Real<T>;
  Pixels shape;
  R eps;
  const R *scale, *bias;
  const T *x, *dy;
  T* out;
  R* parts;  ///< (2, rows, channels).

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const int n = shape.channels;
    R *scales = parts, *biases = parts;
    if (dy) {
      scales += long{row} * n;
      biases += (long{shape.images} * shape.blocks() + row) * n;
      lanes.For(n, [&](int c) { scales[c] = biases[c] = 0; });
    }
    shape.ForEachPixel(row, [&](long at, auto step) {
      const auto in = [&](const T* array, int c) {
        return Load(array[at + c * step]);
      };
      const R mean = lanes.Sum(n, [&](int c) { return in(x, c); }) / n;
      const R scatter = lanes.Sum(
          n, [&](int c) { return (in(x, c) - mean) * (in(x, c) - mean); });
      const R gain = 1 / std::sqrt(scatter / n + eps);
      const auto z = [&](int c) { return (in(x, c) - mean) * gain; };
      if (!dy) {
        return lanes.For(n, [&](int c) {
          Store(scale[c] * z(c) + bias[c], out[at + c * step]);
        });
      }
      const auto dz = [&](int c) { return in(dy, c) * scale[c]; };
      const R offset = lanes.Sum(n, dz) / n;
      const R tilt = lanes.Sum(n, [&](int c) { return dz(c) * z(c); }) / n;
      lanes.For(n, [&](int c) {
        scales[c] += in(dy, c) * z(c);
        biases[c] += in(dy, c);
        Store(gain * (dz(c) - offset - tilt * z(c)), out[at + c * step]);
      });
    });
  }
};

/// out = in times the gate of its image and channel. Going backward, `in` is
/// the top's gradient, and `parts` takes the gate's, from `x`.
template <typename T>
struct GateRows {
  Pixels shape;  ///< With the channels last.
  const Real<T>* gates;
  const T *in, *x;
  T* out;
  Real<T>* parts;  ///< (rows, channels), or null.

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    const long n = shape.channels;
    const Real<T>* gate = gates + row / shape.blocks() * n;
    if (parts) lanes.For(n, [&](int c) { parts[row * n + c] = 0; });
    shape.ForEachPixel(row, [&](long at, auto) {
      if (parts) {
        lanes.For(n, [&](int c) {
          parts[row * n + c] += Load(in[at + c]) * Load(x[at + c]);
        });
      }
      lanes.For(n,
                [&](int c) { Store(Load(in[at + c]) * gate[c], out[at + c]); });
    });
  }
};

/// For each row, sums `count` parts of `channels` values, and `adds` or writes.
template <typename T>
struct SumParts {
  int count, channels;
  bool adds;
  const T* parts;
  T* sums;

  template <typename Lanes>
  KERNELS_HOST_DEVICE void operator()(int row, Lanes lanes) const {
    T* sum = sums + long{row} * channels;
    if (!adds) lanes.For(channels, [&](int c) { sum[c] = 0; });
    for (long part = long{row} * count; part < long{row + 1} * count; ++part) {
      lanes.For(channels, [&](int c) { sum[c] += parts[part * channels + c]; });
    }
  }
};

}  // namespace kernels

#endif  // KERNELS_PIXEL_KERNELS_HPP_
