// The kernels that keep their values in vector registers. Each is written once,
// in src/caffe/engine/cpu/vectors, and compiled for each width of register.

#ifndef CAFFE_ENGINE_CPU_VECTOR_KERNELS_HPP_
#define CAFFE_ENGINE_CPU_VECTOR_KERNELS_HPP_

#include <array>
#include <cstdint>

#include "caffe/engine/cpu/gemm.hpp"
#include "caffe/engine/cpu/winograd_transform.hpp"

namespace caffe::engine {

/// Memory that will be read soon.
struct Ahead {
  uintptr_t start = 0;  ///< A guess, which need not be an address of ours.
  int64_t bytes = 0;
};

/// c = start + a b, for one panel of b.
struct PanelProduct {
  Type type;  ///< Of a and b, which are read as words.
  const void* a;
  int64_t a_row, a_step;  ///< In bytes: to the next row, and the next word.
  Matrix b, c;
  Finish finish;       ///< Its bias is not read.
  const float* start;  ///< May be null.
  int64_t start_pitch;
  Ahead ahead[2];
};

/// One row of a depthwise convolution, each channel by itself:
///
///     out[t] = sum over runs and k < width of weights[k] in[t stride + k]
struct Correlation {
  static constexpr int kMostWidth = 7, kMostStride = 2;
  /// Neighbouring taps. in[q] is read only for q from `begin` to `end`.
  struct Run {
    const void* in;
    int begin, end;
    float* weights;
  };

  Type type;
  int channels, outputs, width, stride;
  int64_t in_pitch, out_pitch, weight_pitch;  ///< In values.
  const Run* runs;
  int run_count;
  void* out;
  Finish finish;
  /// The next rows of both arrays, with their bytes for each value of `out`.
  Ahead ahead[2];
};

/// Values from `begin` to `end` of arrays with their channels last, in lines of
/// `width`. A line holds whole pixels, so position j of each is of one channel.
struct Lines {
  /// For each position. dx = gain dv - offset - tilt (x - mean), and the rest
  /// are as in Coefficients.
  struct Lanes {
    float *mean, *gain, *bias, *slope, *offset, *tilt;
  };
  /// What a pass of gradients writes. The last takes the ReLU's mask from y.
  enum Written { kNothing, kDx, kDv, kDvByOutput };

  Type type;
  int64_t begin, end;
  int width;
  Lanes lanes;
  kernels::Activation activation;
};
/// Lanes of sums, which the kernels add to.
using Sums = std::array<float*, 3>;

struct VectorKernels {
  /// Sums x - mean and its square.
  void (*moments)(const Lines& lines, const void* x, Sums sums);
  void (*map)(const Lines& lines, const void* x, const void* addend, void* y);
  /// Sums dv, dv (x - mean) and the slope's gradient, unless `sums` are null.
  void (*gradients)(const Lines& lines, const void* x, const void* y,
                    const void* dy, Sums sums, Lines::Written written,
                    void* out);
  void (*correlate)(const Correlation& row);
  /// Reads `out` as its gradient, and adds the weights' gradient to `weights`.
  void (*correlate_weights)(const Correlation& row);
  void (*multiply)(const PanelProduct& product);
  /// Packs a matrix that is not transposed.
  void (*pack)(const Matrix& from, const Panels& to);
  /// Writes `tiles` to the rows of `points` from `row` on. It takes as many
  /// channels as `points` has columns, from where `images` points.
  void (*apply)(const winograd::Tiling& tiling, Range tiles, const void* images,
                const winograd::Points& points, int row);
  /// The adjoint of `apply`, which overwrites the images. Input windows
  /// overlap, so an image's tiles must come in order. Only outputs take a
  /// `finish`.
  void (*adjoint)(const winograd::Tiling& tiling, Range tiles,
                  const winograd::Points& points, const Finish& finish,
                  void* images, int row);
};

/// Only the first takes bfloats.
extern const VectorKernels kAvx512Kernels, kAvx2Kernels, kPlainKernels;

/// The widest that this CPU runs.
const VectorKernels& Kernels();

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_VECTOR_KERNELS_HPP_
