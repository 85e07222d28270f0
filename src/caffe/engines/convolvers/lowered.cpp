// Convolution as matrix products, on a row for each output pixel that holds its
// patch of the input. For a 1 x 1 kernel those rows are the image itself and
// the weights serve as Caffe stores them, so nothing is copied or reordered.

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

class LoweredConvolver : public Convolver {
 public:
  explicit LoweredConvolver(const ConvShape& s)
      : s_(s),
        taps_(s.kernel[0] * s.kernel[1]),
        patch_(taps_ * s.in_channels),
        pixels_(s.out[0] * s.out[1]),
        gathers_(taps_ > 1 || s.stride != Pair{1, 1} || s.pad != Pair{0, 0}) {
    // Both gradients read dy, so a chunk should stay in the cache between them.
    // Yet it must outweigh the weights, which each product reads again.
    const int64_t fit = (1 << 17) / (patch_ + s.out_channels);
    const int64_t rows = std::max<int64_t>(fit, 512) * omp_get_max_threads();
    chunk_ = CeilDiv(s.images, CeilDiv(s.images, CeilDiv(rows, pixels_)));
  }

  void Forward(const void* x, const float* w, const float* bias,
               void* y) override {
    const Room room = Prepare(w, false);
    if (bias) ConvertFloats(s_.out_channels, bias, s_.type, room.bias);
    for (int64_t first = 0; first < s_.images; first += chunk_) {
      const int images = std::min(chunk_, s_.images - first),
                rows = images * pixels_;
      const void* in =
          Gather(At(x, s_.type, first * s_.in_image()), images, room);
      void* out = At(y, s_.type, first * s_.out_image());
      if (bias) {
        ParallelFor(rows, images * s_.out_image(), [&](int64_t i) {
          std::memcpy(At(out, s_.type, i * s_.out_channels), room.bias,
                      s_.out_channels * SizeOf(s_.type));
        });
      }
      for (int g = 0; g < s_.groups; ++g) {
        Multiply(Group(in, rows, patch_, g), W(room.w, s_.type, g).t(),
                 Group(out, rows, s_.out_channels, g), bias != nullptr);
      }
    }
  }

  void Backward(const void* x, const float* w, const void* dy, void* dx,
                float* dw) override {
    const Room room = Prepare(dx ? w : nullptr, dw && taps_ > 1);
    for (int64_t first = 0; first < s_.images; first += chunk_) {
      const int images = std::min(chunk_, s_.images - first),
                rows = images * pixels_;
      const int64_t at = first * s_.in_image();
      const auto out = [&](int g) {
        return Group(At(dy, s_.type, first * s_.out_image()), rows,
                     s_.out_channels, g);
      };
      const void* in = dw ? Gather(At(x, s_.type, at), images, room) : nullptr;
      for (int g = 0; dw && g < s_.groups; ++g) {
        Multiply(out(g).t(), Group(in, rows, patch_, g),
                 W(taps_ > 1 ? room.dw : dw, Type::kFloat, g),
                 taps_ == 1 || first > 0);
      }
      if (!dx) continue;
      void* to = gathers_ ? room.patches : At(dx, s_.type, at);
      for (int g = 0; g < s_.groups; ++g) {
        Multiply(out(g), W(room.w, s_.type, g), Group(to, rows, patch_, g),
                 false);
      }
      if (gathers_) Scatter(to, images, At(dx, s_.type, at));
    }
    if (!dw || taps_ == 1) return;
    ParallelFor(s_.out_channels, s_.weights(), [&](int64_t i) {
      // The weights' copy has served its turn.
      float* one = room.copy + i * patch_;
      TransposeFloats(taps_, s_.in_channels, room.dw + i * patch_,
                      s_.in_channels, one, taps_);
      AddFloats(patch_, one, dw + i * patch_);
    });
  }

 private:
  struct Room {
    float *copy, *dw, *patches, *bias;
    const void* w;  ///< In the order and the type of the patches.
  };

  Room Prepare(const float* w, bool dw) const {
    const size_t size = SizeOf(s_.type), weights = size * s_.weights();
    const bool copies = taps_ > 1 || s_.type != Type::kFloat;
    const auto a = HostScratch({copies * weights, dw * weights,
                                gathers_ * size * chunk_ * pixels_ * patch_,
                                size * s_.out_channels});
    if (w && taps_ > 1) {
      ParallelFor(s_.out_channels, s_.weights(), [&](int64_t i) {
        TransposeFloats(s_.in_channels, taps_, w + i * patch_, taps_,
                        a[0] + i * patch_, s_.in_channels);
      });
    } else if (w && copies) {
      ConvertFloats(s_.weights(), w, s_.type, a[0]);
    }
    return {a[0], a[1], a[2], a[3], copies ? a[0] : w};
  }

  Matrix Group(const void* values, int rows, int columns, int g) const {
    const int own = columns / s_.groups;
    return {At(values, s_.type, g * own), rows, own, columns, s_.type};
  }
  Matrix W(const void* w, Type type, int g) const {
    const int64_t in = patch_ / s_.groups, out = s_.out_channels / s_.groups;
    return {At(w, type, g * out * in), out, in, in, type};
  }

  /// Calls body(offset in the patches, offset in the images or -1) for each
  /// pixel of each patch of an image.
  template <typename Body>
  void ForEachTap(int64_t image, const Body& body) const {
    int64_t at = image * pixels_ * patch_;
    for (int pixel = 0; pixel < pixels_; ++pixel) {
      const int top = pixel / s_.out[1] * s_.stride[0] - s_.pad[0];
      const int left = pixel % s_.out[1] * s_.stride[1] - s_.pad[1];
      for (int i = 0; i < s_.kernel[0]; ++i) {
        for (int j = 0; j < s_.kernel[1]; ++j, at += s_.in_channels) {
          const int h = top + i * s_.dilation[0], w = left + j * s_.dilation[1];
          const bool inside = h >= 0 && h < s_.in[0] && w >= 0 && w < s_.in[1];
          body(at,
               inside ? ((image * s_.in[0] + h) * s_.in[1] + w) * s_.in_channels
                      : -1);
        }
      }
    }
  }

  const void* Gather(const void* x, int images, const Room& room) const {
    if (!gathers_) return x;
    const size_t bytes = s_.in_channels * SizeOf(s_.type);
    ParallelFor(images, images * s_.in_image(), [&](int64_t image) {
      ForEachTap(image, [&](int64_t to, int64_t from) {
        void* tap = At(room.patches, s_.type, to);
        from < 0 ? std::memset(tap, 0, bytes)
                 : std::memcpy(tap, At(x, s_.type, from), bytes);
      });
    });
    return room.patches;
  }

  /// The adjoint of Gather.
  void Scatter(const void* patches, int images, void* dx) const {
    const size_t size = SizeOf(s_.type);
    ParallelFor(images, images * s_.in_image(), [&](int64_t image) {
      std::memset(At(dx, s_.type, image * s_.in_image()), 0,
                  s_.in_image() * size);
      ForEachTap(image, [&](int64_t from, int64_t to) {
        if (to < 0) return;
        if (taps_ == 1) {
          std::memcpy(At(dx, s_.type, to), At(patches, s_.type, from),
                      s_.in_channels * size);
        } else {
          AddFloats(s_.in_channels, static_cast<const float*>(patches) + from,
                    static_cast<float*>(dx) + to);
        }
      });
    });
  }

  ConvShape s_;
  int taps_, patch_, pixels_;
  bool gathers_;
  int64_t chunk_;  // In images.
};

}  // namespace

std::unique_ptr<Convolver> MakeLoweredConvolver(const ConvShape& shape) {
  return std::make_unique<LoweredConvolver>(shape);
}

}  // namespace caffe::engines
