// With the channels last, a 1 x 1 convolution is a matrix product on the
// weights as Caffe stores them, so it needs none of the direct convolver's
// reorders. With a stride, the pixels that count are gathered first.

#include <omp.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "caffe/engines/convolver.hpp"
#include "caffe/engines/cpu_device.hpp"
#include "caffe/engines/memory.hpp"
#include "caffe/engines/onednn.hpp"

namespace caffe::engines {
namespace {

class PointwiseConvolver : public Convolver {
 public:
  explicit PointwiseConvolver(const ConvShape& s)
      : s_(s), pixels_(int64_t{s.images} * s.out[0] * s.out[1]) {
    // Both gradients read dy, so a chunk should stay in the cache between them.
    // Yet it must outweigh the weights, which each product reads again.
    const int64_t fit = (1 << 17) / (s.in_channels + s.out_channels);
    const int64_t rows = std::max<int64_t>(fit, 512) * omp_get_max_threads();
    chunk_ = CeilDiv(pixels_, CeilDiv(pixels_, rows));
  }

  void Forward(const void* x, const float* w, const float* bias,
               void* y) override {
    const auto room = Room();
    const void* weights = InType(w, room[0]);
    if (bias) ConvertFloats(s_.out_channels, bias, s_.type, room[2]);
    for (int64_t first = 0; first < pixels_; first += chunk_) {
      const int rows = std::min(chunk_, pixels_ - first);
      const void* in = Gather(x, first, rows, room[1]);
      void* out = At(y, s_.type, first * s_.out_channels);
      if (bias) {
        ParallelFor(rows, int64_t{rows} * s_.out_channels, [&](int64_t i) {
          std::memcpy(At(out, s_.type, i * s_.out_channels), room[2],
                      s_.out_channels * SizeOf(s_.type));
        });
      }
      for (int g = 0; g < s_.groups; ++g) {
        Multiply(X(in, rows, g), W(weights, s_.type, g).t(), Y(out, rows, g),
                 bias != nullptr);
      }
    }
  }

  void Backward(const void* x, const float* w, const void* dy, void* dx,
                float* dw) override {
    const auto room = Room();
    const void* weights = dx ? InType(w, room[0]) : nullptr;
    if (dx && strided()) {
      ForEachPiece(s_.images * s_.in_image(), [&](int64_t at, int size) {
        std::memset(At(dx, s_.type, at), 0, size * SizeOf(s_.type));
      });
    }
    for (int64_t first = 0; first < pixels_; first += chunk_) {
      const int rows = std::min(chunk_, pixels_ - first);
      const void* out = At(dy, s_.type, first * s_.out_channels);
      const void* in = dw ? Gather(x, first, rows, room[1]) : nullptr;
      for (int g = 0; dw && g < s_.groups; ++g) {
        Multiply(Y(out, rows, g).t(), X(in, rows, g), W(dw, Type::kFloat, g),
                 true);
      }
      if (!dx) continue;
      void* to = strided() ? room[1] : At(dx, s_.type, first * s_.in_channels);
      for (int g = 0; g < s_.groups; ++g) {
        Multiply(Y(out, rows, g), W(weights, s_.type, g), X(to, rows, g),
                 false);
      }
      if (!strided()) continue;
      ForEachPixel(first, rows, [&](int64_t gathered, int64_t spread) {
        CopyPixel(to, gathered, dx, spread);
      });
    }
  }

 private:
  bool strided() const { return s_.in != s_.out; }

  /// For the weights in bfloat16, a gathered chunk and the bias.
  std::vector<float*> Room() const {
    const size_t size = SizeOf(s_.type);
    return HostScratch({s_.type == Type::kFloat ? 0 : size * s_.weights(),
                        strided() ? size * chunk_ * s_.in_channels : 0,
                        size * s_.out_channels});
  }

  const void* InType(const float* w, void* room) const {
    if (s_.type == Type::kFloat) return w;
    ConvertFloats(s_.weights(), w, s_.type, room);
    return room;
  }

  Matrix Group(const void* pixels, int rows, int channels, int g) const {
    const int own = channels / s_.groups;
    return {At(pixels, s_.type, g * own), rows, own, channels, s_.type};
  }
  Matrix X(const void* x, int rows, int g) const {
    return Group(x, rows, s_.in_channels, g);
  }
  Matrix Y(const void* y, int rows, int g) const {
    return Group(y, rows, s_.out_channels, g);
  }
  Matrix W(const void* w, Type type, int g) const {
    const int64_t in = s_.in_channels / s_.groups;
    const int64_t out = s_.out_channels / s_.groups;
    return {At(w, type, g * out * in), out, in, in, type};
  }

  /// Calls body(row of the chunk, pixel of the input).
  template <typename Body>
  void ForEachPixel(int64_t first, int rows, const Body& body) const {
    ParallelFor(rows, int64_t{rows} * s_.in_channels, [&](int64_t i) {
      const int64_t line = (first + i) / s_.out[1];
      const int64_t h =
          line / s_.out[0] * s_.in[0] + line % s_.out[0] * s_.stride[0];
      body(i, h * s_.in[1] + (first + i) % s_.out[1] * s_.stride[1]);
    });
  }

  void CopyPixel(const void* from, int64_t i, void* to, int64_t j) const {
    std::memcpy(At(to, s_.type, j * s_.in_channels),
                At(from, s_.type, i * s_.in_channels),
                s_.in_channels * SizeOf(s_.type));
  }

  const void* Gather(const void* x, int64_t first, int rows, void* room) const {
    if (!strided()) return At(x, s_.type, first * s_.in_channels);
    ForEachPixel(first, rows, [&](int64_t gathered, int64_t spread) {
      CopyPixel(x, spread, room, gathered);
    });
    return room;
  }

  ConvShape s_;
  int64_t pixels_, chunk_;
};

}  // namespace

std::unique_ptr<Convolver> MakePointwiseConvolver(const ConvShape& shape) {
  return std::make_unique<PointwiseConvolver>(shape);
}

}  // namespace caffe::engines
