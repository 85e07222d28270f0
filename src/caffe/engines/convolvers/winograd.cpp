// Convolution as one matrix product for each point of Winograd's transform.
//
// With X, W and Y the transforms of input, filter and output, y = Y'(X(x) W(w))
// takes 4 times fewer multiplications than the direct sum for a 3 x 3 kernel,
// and 6.25 times fewer for 5 x 5. The gradients follow by the chain rule, and
// share one transform of dy.

#include <algorithm>
#include <map>
#include <utility>

#include "caffe/engines/convolver.hpp"
#include "caffe/engines/memory.hpp"
#include "caffe/engines/onednn.hpp"
#include "caffe/engines/parallel.hpp"
#include "caffe/engines/winograd_transform.hpp"

namespace caffe::engines {
namespace {

using Transform = WinogradTransform;

ConvShape::Pair TilesOf(const ConvShape& shape) {
  return {static_cast<int>(CeilDiv(shape.out[0], Transform::kStep)),
          static_cast<int>(CeilDiv(shape.out[1], Transform::kStep))};
}

class WinogradConvolver : public Convolver {
 public:
  explicit WinogradConvolver(const ConvShape& s)
      : shape_(s),
        x_(Transform::kInput, s.kernel[0], s.in_channels, s.in, s.pad,
           TilesOf(s)),
        w_(Transform::kFilter, s.kernel[0], s.in_channels, s.kernel, {0, 0},
           {1, 1}),
        y_(Transform::kOutput, s.kernel[0], s.out_channels, s.out, {0, 0},
           TilesOf(s)) {
    // A chunk's points should stay in the cache, yet outweigh the filters,
    // which each chunk reads again.
    constexpr size_t kCacheBytes = 4 << 20;
    const size_t bytes = std::max(kCacheBytes, 2 * w_.size(s.out_channels));
    const int fit = std::max<size_t>(1, bytes / (x_.size(1) + y_.size(1)));
    chunk_ = CeilDiv(s.images, CeilDiv(s.images, fit));
  }

  void Forward(const float* x, const float* w, const float* bias,
               float* y) override {
    const Buffers b = Prepare(false);
    w_.Apply(shape_.out_channels, w, b.w, b.canvas);
    for (int64_t i = 0; i < shape_.images; i += chunk_) {
      const int count = std::min<int>(chunk_, shape_.images - i);
      x_.Apply(count, x + i * shape_.in_image(), b.x, b.canvas);
      Multiply(kY, count, b);
      y_.Adjoint(count, b.y, bias, y + i * shape_.out_image(), b.canvas);
    }
  }

  void Backward(const float* x, const float* w, const float* dy, float* dx,
                float* dw) override {
    // A lone chunk is done with the filters before it writes their gradient.
    const Buffers b = Prepare(chunk_ < shape_.images);
    if (dx) w_.Apply(shape_.out_channels, w, b.w, b.canvas);
    for (int64_t i = 0; i < shape_.images; i += chunk_) {
      const int count = std::min<int>(chunk_, shape_.images - i);
      y_.Apply(count, dy + i * shape_.out_image(), b.y, b.canvas);
      if (dx) {
        Multiply(kDx, count, b);
        x_.Adjoint(count, b.x, nullptr, dx + i * shape_.in_image(), b.canvas);
      }
      if (dw) {
        x_.Apply(count, x + i * shape_.in_image(), b.x, b.canvas);
        Multiply(i == 0 ? kDw : kMoreDw, count, b);
      }
    }
    if (dw) w_.Adjoint(shape_.out_channels, b.dw, nullptr, dw, b.canvas);
  }

 private:
  enum Result { kY, kDx, kDw, kMoreDw };

  struct Buffers {
    float *x, *y, *canvas, *w, *dw;
  };

  Buffers Prepare(bool separate_dw) const {
    const size_t filters = w_.size(shape_.out_channels);
    const auto arrays =
        HostScratch({x_.size(chunk_), y_.size(chunk_), x_.scratch_size(),
                     filters, separate_dw ? filters : 0});
    return {arrays[0], arrays[1], arrays[2], arrays[3],
            arrays[separate_dw ? 4 : 3]};
  }

  Product Plan(Result result, int count) const {
    const int rows = count * TilesOf(shape_)[0] * TilesOf(shape_)[1];
    const int in = shape_.in_channels, out = shape_.out_channels;
    const memory::desc x = Matrix(rows, in, x_.row()),
                       y = Matrix(rows, out, y_.row()),
                       w = Matrix(out, in, w_.row());
    if (result == kY) return {x, Transposed(w), y, false};
    if (result == kDx) return {y, w, x, false};
    return {Transposed(y), x, w, result == kMoreDw};
  }

  void Multiply(Result result, int count, const Buffers& b) {
    auto found = products_.find({result, count});
    if (found == products_.end()) {
      found = products_.emplace(std::pair(result, count), Plan(result, count))
                  .first;
    }
    Product& product = found->second;
    for (int point = 0; point < x_.points(); ++point) {
      float* x = b.x + point * x_.stride(count);
      float* y = b.y + point * y_.stride(count);
      const int64_t at = point * w_.stride(shape_.out_channels);
      if (result == kY) {
        product(x, b.w + at, y);
      } else if (result == kDx) {
        product(y, b.w + at, x);
      } else {
        product(y, x, b.dw + at);
      }
    }
  }

  ConvShape shape_;
  Transform x_, w_, y_;
  int chunk_;
  std::map<std::pair<Result, int>, Product> products_;
};

}  // namespace

double WinogradSpeedup(const ConvShape& s) {
  using Pair = ConvShape::Pair;
  const bool possible = (s.kernel == Pair{3, 3} || s.kernel == Pair{5, 5}) &&
                        s.groups == 1 && s.stride == Pair{1, 1} &&
                        s.dilation == Pair{1, 1};
  if (!possible) return 0;
  // Costs in multiplications for each pair of channels. Measured: transforming
  // a value costs about 20, and a filter's point, which misses the cache, 64.
  const double side = s.kernel[0] + Transform::kStep - 1;
  const double tiles = 1.0 * s.images * TilesOf(s)[0] * TilesOf(s)[1];
  const double transforms =
      20.0 * kBlock *
      (CeilDiv(s.in_channels, kBlock) + CeilDiv(s.out_channels, kBlock)) /
      s.in_channels / s.out_channels;
  const double direct =
      1.0 * s.images * s.out[0] * s.out[1] * s.kernel[0] * s.kernel[1];
  return direct / (side * side * (tiles * (1 + transforms) + 64));
}

std::unique_ptr<Convolver> MakeWinogradConvolver(const ConvShape& shape) {
  return std::make_unique<WinogradConvolver>(shape);
}

}  // namespace caffe::engines
