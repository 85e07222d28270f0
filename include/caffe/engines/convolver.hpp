#ifndef CAFFE_ENGINES_CONVOLVER_HPP_
#define CAFFE_ENGINES_CONVOLVER_HPP_

#include <array>
#include <cstdint>
#include <memory>
#include <tuple>

namespace caffe::engines {

/// A 2-D convolution. Pairs are (height, width); channels count all groups.
struct ConvShape {
  using Pair = std::array<int, 2>;

  int images, groups, in_channels, out_channels;
  Pair in, out, kernel, stride, pad, dilation;

  int64_t in_image() const { return int64_t{in_channels} * in[0] * in[1]; }
  int64_t out_image() const { return int64_t{out_channels} * out[0] * out[1]; }
  int64_t weights() const {
    return int64_t{out_channels} * in_channels / groups * kernel[0] * kernel[1];
  }
  auto key() const {
    return std::tie(images, groups, in_channels, out_channels, in, out, kernel,
                    stride, pad, dilation);
  }
};

/// One way to compute a convolution of one shape, on arrays in Caffe's layout.
class Convolver {
 public:
  virtual ~Convolver() = default;

  /// y = w * x + bias. `bias` may be null.
  virtual void Forward(const float* x, const float* w, const float* bias,
                       float* y) = 0;

  /// Overwrites dx and adds to dw. Either may be null.
  virtual void Backward(const float* x, const float* w, const float* dy,
                        float* dx, float* dw) = 0;
};

/// The convolver that should be fastest for this shape on the CPU.
std::unique_ptr<Convolver> MakeCpuConvolver(const ConvShape& shape);

/// oneDNN's direct convolution, for any shape.
std::unique_ptr<Convolver> MakeDirectConvolver(const ConvShape& shape);

/// An estimate of how many times faster Winograd's algorithm is than the direct
/// one, or 0 where it does not apply.
double WinogradSpeedup(const ConvShape& shape);
std::unique_ptr<Convolver> MakeWinogradConvolver(const ConvShape& shape);

/// A matrix product for each image, for 1 x 1 kernels.
std::unique_ptr<Convolver> MakePointwiseConvolver(const ConvShape& shape);

using ConvolverMaker = std::unique_ptr<Convolver> (*)(const ConvShape&);

/// Runs one single-threaded convolver on each slice of the batch.
std::unique_ptr<Convolver> MakeSlicedConvolver(const ConvShape& shape,
                                               int slices, ConvolverMaker make);

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_CONVOLVER_HPP_
