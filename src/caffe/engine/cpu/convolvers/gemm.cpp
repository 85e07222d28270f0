// Convolution as matrix products, on a row for each output pixel that holds its
// patch of the input. For a 1 x 1 kernel those rows are the image itself.

#include "caffe/engine/cpu/gemm.hpp"

#include <omp.h>

#include <algorithm>
#include <vector>

#include "caffe/engine/convolver.hpp"
#include "caffe/engine/cpu/cpu_device.hpp"
#include "caffe/engine/cpu/im2col.hpp"
#include "caffe/system/host_memory.hpp"
#include "kernels/shares.hpp"

namespace caffe::engine {

using kernels::InShares;

namespace {

class GemmConvolver : public Convolver {
 public:
  explicit GemmConvolver(const ConvShape& s)
      : s_(s),
        taps_(s.kernel[0] * s.kernel[1]),
        patch_(taps_ * s.in_channels),
        pixels_(s.out[0] * s.out[1]),
        gathers_(taps_ > 1 || s.stride != Pair{1, 1} || s.pad != Pair{0, 0}) {
    // Both gradients read dy, so a chunk should stay in the cache between them.
    // Yet it must outweigh the weights, which each product reads again.
    const int64_t fit =
        (512 << 10) / SizeOf(s.type) / (patch_ + s.out_channels);
    const int64_t rows = std::max<int64_t>(fit, 256) * omp_get_max_threads();
    chunk_ = CeilDiv(s.images, CeilDiv(s.images, CeilDiv(rows, pixels_)));
  }

  void Pack(PackedWeights& weights) override {
    packed_ = weights.In(s_.type, PanelBytes(true), [&](auto* w, float* room) {
      PackAll(w, true, MakeRoom(false).ordered, room);
    });
  }

  void Forward(const void* x, const float* w, const float* bias,
               void* y) override {
    const Room room = MakeRoom(false);
    if (!s_.packed) PackAll(w, true, room.ordered, room.panels);
    float* panels = s_.packed ? packed_ : room.panels;
    const Finish finish{bias, s_.adds, s_.activation};
    for (int64_t first = 0; first < s_.images; first += chunk_) {
      const int images = std::min(chunk_, s_.images - first);
      const Matrix in = Patches(x, first, images, room);
      const Matrix out = Outputs(y, first, images);
      MultiplyGroups(in, panels, true, out, finish);
    }
  }

  void Backward(const void* x, const float* w, const void* dy, void* dx,
                bool adds, float* dw) override {
    const Room room = MakeRoom(true);
    if (dx) PackAll(w, false, room.ordered, room.panels);
    for (int64_t first = 0; first < s_.images; first += chunk_) {
      const int images = std::min(chunk_, s_.images - first);
      const Matrix out = Outputs(dy, first, images);
      if (dx) {
        void* to = At(dx, s_.type, first * s_.in_image());
        const Matrix in{gathers_ ? room.patches : to, out.rows, patch_, patch_,
                        gathers_ ? Type::kFloat : s_.type};
        MultiplyGroups(out, room.panels, false, in,
                       {nullptr, adds && !gathers_});
        if (gathers_) Col2Im(s_, images, room.patches, to, adds);
      }
      if (!dw) continue;
      const Matrix in = Patches(x, first, images, room);
      for (int g = 0; g < s_.groups; ++g) {
        SumOverRows(Group(out, g), Group(in, g),
                    Weights(taps_ > 1 ? room.ordered : dw, g),
                    taps_ == 1 || first > 0);
      }
    }
    if (!dw || taps_ == 1) return;
    ParallelFor(s_.out_channels, s_.weights(), [&](int64_t i) {
      const int in = s_.in_channels / s_.groups, size = taps_ * in;
      AddTransposed(taps_, in, room.ordered + i * size, dw + i * size);
    });
  }

 private:
  struct Room {
    float* ordered;  ///< Weights or their gradient, in the order of a patch.
    float *panels, *patches;
  };

  Room MakeRoom(bool backward) const {
    const auto a =
        HostScratch({(taps_ > 1) * sizeof(float) * s_.weights(),
                     s_.packed ? 0 : PanelBytes(!backward),
                     gathers_ * sizeof(float) * chunk_ * pixels_ * patch_});
    return {a[0], a[1], a[2]};
  }

  Matrix Group(const Matrix& all, int g) const {
    const int own = all.columns / s_.groups;
    return all.Columns(g * own, own);
  }

  Matrix Weights(const float* w, int g) const {
    const int64_t in = patch_ / s_.groups, out = s_.out_channels / s_.groups;
    return {w + g * out * in, out, in, in};
  }

  /// A group's weights, which the forward pass takes transposed.
  Panels PanelsOf(float* words, bool forward, int g) const {
    const int in = patch_ / s_.groups, out = s_.out_channels / s_.groups;
    Panels panels{words, forward ? in : out, forward ? out : in, s_.type};
    panels.words += g * panels.bytes() / sizeof(float);
    return panels;
  }

  size_t PanelBytes(bool forward) const {
    return s_.groups * PanelsOf(nullptr, forward, 0).bytes();
  }

  void MultiplyGroups(const Matrix& from, float* panels, bool forward,
                      const Matrix& to, const Finish& finish) const {
    // One group alone is often too small to share among the threads.
    const int64_t products = s_.groups > 1 ? to.rows * s_.weights() : 0;
    InShares(to.rows, 1, products, [&](int64_t first, int64_t count) {
      for (int g = 0; g < s_.groups; ++g) {
        Multiply(Group(from.Rows(first, count), g),
                 PanelsOf(panels, forward, g), Group(to.Rows(first, count), g),
                 finish.From(g * to.columns / s_.groups));
      }
    });
  }

  void PackAll(const float* w, bool forward, float* ordered,
               float* panels) const {
    if (taps_ > 1) {
      ParallelFor(s_.out_channels, s_.weights(), [&](int64_t i) {
        const int in = s_.in_channels / s_.groups, size = taps_ * in;
        TransposeFloats(in, taps_, w + i * size, taps_, ordered + i * size, in);
      });
    }
    for (int g = 0; g < s_.groups; ++g) {
      const Matrix own = Weights(taps_ > 1 ? ordered : w, g);
      engine::Pack(forward ? own.t() : own, PanelsOf(panels, forward, g));
    }
  }

  Matrix Outputs(const void* y, int64_t first, int64_t images) const {
    return {At(y, s_.type, first * s_.out_image()), images * pixels_,
            s_.out_channels, s_.out_channels, s_.type};
  }

  Matrix Patches(const void* x, int64_t first, int64_t images,
                 const Room& room) const {
    x = At(x, s_.type, first * s_.in_image());
    if (gathers_) Im2Col(s_, images, x, room.patches);
    return {gathers_ ? room.patches : x, images * pixels_, patch_, patch_,
            s_.type};
  }

  ConvShape s_;
  int taps_, patch_, pixels_;
  bool gathers_;
  int64_t chunk_;  // In images.
  float* packed_ = nullptr;
};

}  // namespace

std::unique_ptr<Convolver> MakeGemmConvolver(const ConvShape& shape) {
  return std::make_unique<GemmConvolver>(shape);
}

}  // namespace caffe::engine
