#ifndef CAFFE_ENGINE_CONVOLVER_HPP_
#define CAFFE_ENGINE_CONVOLVER_HPP_

#include <any>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <tuple>
#include <vector>

#include "caffe/engine/memory_pool.hpp"
#include "caffe/engine/values.hpp"
#include "kernels/activations.hpp"

namespace caffe::engine {

using Pair = std::array<int, 2>;  ///< Height and width.

/// A 2-D convolution, y = w * x + bias. Channels count all groups.
struct ConvShape {
  int images, groups, in_channels, out_channels;
  Pair in, out, kernel, stride, pad, dilation;
  Type type = Type::kFloat;  ///< Of x and y. The weights are floats.
  bool bias = false;

  /// For inference on the CPU: the weights are given once, to Pack.
  bool packed = false;
  /// Only if packed: y's old values are added, and then this is applied.
  bool adds = false;
  kernels::Activation activation;

  int64_t in_image() const { return int64_t{in_channels} * in[0] * in[1]; }
  int64_t out_image() const { return int64_t{out_channels} * out[0] * out[1]; }
  int64_t weights() const {
    return int64_t{out_channels} * in_channels / groups * kernel[0] * kernel[1];
  }
  auto key() const {
    return std::tie(images, groups, in_channels, out_channels, in, out, kernel,
                    stride, pad, dilation, type, bias, packed, adds,
                    activation.row, activation.a, activation.b);
  }
};

/// A convolution's weights, in each layout that a convolver has asked for. A
/// new batch size then seldom costs another packing.
class PackedWeights {
 public:
  PackedWeights(MemoryPool& pool, std::function<std::vector<float>()> weights)
      : pool_(pool), weights_(std::move(weights)) {}

  /// For a new layout, calls pack(Caffe's weights, `size` bytes of room).
  template <typename Layout, typename Pack>
  float* In(const Layout& layout, size_t size, const Pack& pack) {
    for (const auto& [some, values] : packings_) {
      const Layout* known = std::any_cast<Layout>(&some);
      if (known && *known == layout) return static_cast<float*>(values.get());
    }
    const Memory room = pool_.Borrow(size);
    pack(weights_().data(), static_cast<float*>(room.get()));
    packings_.emplace_back(layout, room);
    return static_cast<float*>(room.get());
  }

 private:
  // Its huge pages matter: one image waits mostly for weights.
  MemoryPool& pool_;
  std::function<std::vector<float>()> weights_;
  std::vector<std::pair<std::any, Memory>> packings_;
};

/// One way to compute a convolution of one shape. Images have their channels
/// last, and weights are in Caffe's layout.
class Convolver {
 public:
  virtual ~Convolver() = default;

  /// For a packed shape, whose Forward then ignores `w`.
  virtual void Pack(PackedWeights& weights) {}

  virtual void Forward(const void* x, const float* w, const float* bias,
                       void* y) = 0;

  /// Adds to dw, and overwrites dx or `adds` to it. Either may be null, and
  /// without dw so may x.
  virtual void Backward(const void* x, const float* w, const void* dy, void* dx,
                        bool adds, float* dw) = 0;
  virtual bool can_add() const { return true; }
};

/// The convolver that should be fastest for this shape on the CPU.
std::unique_ptr<Convolver> MakeCpuConvolver(const ConvShape& shape);

/// oneDNN's direct convolution, for the shapes that cpu/convolvers/choice.cpp
/// trusts it with.
std::unique_ptr<Convolver> MakeOneDnnConvolver(const ConvShape& shape);

/// For a group of one channel on each side.
std::unique_ptr<Convolver> MakeDepthwiseConvolver(const ConvShape& shape);

/// An estimate of how many times faster Winograd's algorithm is than the direct
/// one, or 0 where it does not apply.
double WinogradSpeedup(const ConvShape& shape);
std::unique_ptr<Convolver> MakeWinogradConvolver(const ConvShape& shape);

/// im2col and GEMM, for any shape.
std::unique_ptr<Convolver> MakeGemmConvolver(const ConvShape& shape);

using ConvolverMaker = std::unique_ptr<Convolver> (*)(const ConvShape&);

/// Runs one single-threaded convolver on each slice of the batch.
std::unique_ptr<Convolver> MakeSlicedConvolver(const ConvShape& shape,
                                               int slices, ConvolverMaker make);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CONVOLVER_HPP_
