// Convolution as one matrix product for each point of Winograd's transform.
//
// With X, W and Y the transforms of input, filter and output, y = Y'(X(x) W(w))
// takes 4 times fewer multiplications than the direct sum for a 3 x 3 kernel,
// and 6.25 times fewer for 5 x 5. The gradients follow by the chain rule, and
// share one transform of dy.
//
// The threads share whichever is larger, the tiles or the filters, and take it
// in pieces that stay in the cache. The other is transformed once, for all.

#include <omp.h>

#include <algorithm>
#include <vector>

#include "caffe/engine/convolver.hpp"
#include "caffe/engine/cpu/cpu_device.hpp"
#include "caffe/engine/cpu/vector_kernels.hpp"
#include "caffe/system/host_memory.hpp"
#include "kernels/shares.hpp"

namespace caffe::engine {

using kernels::ForEachShare, kernels::ShareStart;

namespace {

using winograd::kChannels;
using winograd::Points;
using winograd::Tiling;

Pair TilesOf(const ConvShape& shape) {
  return {static_cast<int>(CeilDiv(shape.out[0], winograd::kStep)),
          static_cast<int>(CeilDiv(shape.out[1], winograd::kStep))};
}

int PointsOf(const ConvShape& shape) {
  const int side = winograd::Side(shape.kernel[0], shape.stride[0]);
  return side * side;
}

/// The transforms magnify the rounding of a factor: 5 times for a 3 x 3 kernel,
/// and 19 times for 5 x 5, which is too much for bfloats.
Type FactorType(const ConvShape& shape) {
  return shape.kernel[0] == 3 ? shape.type : Type::kFloat;
}

/// Whether the filters are transformed once, and take under 2 MB.
bool StaysInCache(const ConvShape& s) {
  return s.packed &&
         int64_t{PointsOf(s)} * s.in_channels * s.out_channels < 1 << 19;
}

int Length(Range range) { return range.end - range.begin; }

Range ShareOf(int count, int shares, int i, int unit = 1) {
  return {static_cast<int>(ShareStart(count / unit, shares, i)) * unit,
          static_cast<int>(ShareStart(count / unit, shares, i + 1)) * unit};
}

/// Calls body on even pieces of the range, of about `most` things at most.
template <typename Body>
void InPieces(Range range, int most, int unit, const Body& body) {
  const int pieces = CeilDiv(Length(range), most);
  for (int i = 0; i < pieces; ++i) {
    const Range piece = ShareOf(Length(range), pieces, i, unit);
    body(Range{range.begin + piece.begin, range.begin + piece.end});
  }
}

class WinogradConvolver : public Convolver {
 public:
  explicit WinogradConvolver(const ConvShape& s)
      : s_(s),
        x_{winograd::kInput, s.kernel[0], s.stride[0], s.type,
           s.in_channels,    s.in,        s.pad,       TilesOf(s)},
        y_{winograd::kOutput, s.kernel[0], s.stride[0], s.type,
           s.out_channels,    s.out,       {0, 0},      TilesOf(s)},
        taps_(s.kernel[0] * s.kernel[1]),
        points_(PointsOf(s)),
        tiles_(s.images * TilesOf(s)[0] * TilesOf(s)[1]),
        threads_(omp_get_max_threads()),
        type_(FactorType(s)) {
    const int channels = std::min(s.in_channels, s.out_channels);
    by_filters_ = tiles_ <= std::min(threads_ * channels, 1024) &&
                  channels >= threads_ * kChannels &&
                  !(StaysInCache(s) && tiles_ >= 6 * threads_);
    constexpr int kCacheBytes = 2 << 20;
    chunk_ = std::max<int>(kCacheBytes / (sizeof(float) * points_ *
                                          (s.in_channels + s.out_channels)),
                           64);
  }

  void Pack(PackedWeights& weights) override {
    const int in = s_.in_channels, out = s_.out_channels;
    const auto pack = [&](const float* w, float* room) {
      packed_ = room;
      ForEachShare(threads_, [&](int i) {
        if (!by_filters_) {
          return ForwardFilters(w, ShareOf(in, threads_, i, 2), {0, out},
                                Packed({0, out}));
        }
        ForEachBlock(out, i, [&](Range block) {
          ForwardFilters(w, {0, in}, block, Packed(block));
        });
      });
    };
    packed_ = weights.In(by_filters_ ? threads_ : 0,
                         SizeOf(type_) * PackedAt(out), pack);
  }

  void Forward(const void* x, const float* w, const float* bias,
               void* y) override {
    const int in = s_.in_channels, out = s_.out_channels;
    const auto convolve = [&](Range tiles, Range block, const Points& inputs,
                              const Points& filters, const Points& outputs) {
      Products(inputs, filters, InFloats(outputs));
      Kernels().adjoint(
          y_, tiles, InFloats(outputs),
          {bias ? bias + block.begin : nullptr, s_.adds, s_.activation},
          At(y, s_.type, block.begin), 0);
    };
    if (by_filters_) {
      const Points inputs = ApplyToAll(x_, x);
      return ForEachShare(threads_, [&](int i) {
        ForEachBlock(out, i, [&](Range block) {
          const int size = Length(block);
          auto [outputs, filters] =
              Room(Own(), {{tiles_, size}, {s_.packed ? 0 : in, size}});
          if (s_.packed) {
            filters = Packed(block);
          } else {
            ForwardFilters(w, {0, in}, block, filters);
          }
          convolve({0, tiles_}, block, inputs, filters, outputs);
        });
      });
    }
    const Points filters =
        s_.packed ? Packed({0, out}) : Room(Shared(), {{in, out}})[0];
    if (!s_.packed) {
      ForEachShare(threads_, [&](int i) {
        ForwardFilters(w, ShareOf(in, threads_, i, 2), {0, out}, filters);
      });
    }
    ForEachShare(threads_, [&](int i) {
      InPieces(ShareOf(tiles_, threads_, i), chunk_, 1, [&](Range tiles) {
        const auto [inputs, outputs] =
            Room(Own(), {{Length(tiles), in}, {Length(tiles), out}});
        Kernels().apply(x_, tiles, x, inputs, 0);
        convolve(tiles, {0, out}, inputs, filters, outputs);
      });
    });
  }

  void Backward(const void* x, const float* w, const void* dy, void* dx,
                bool adds, float* dw) override {
    by_filters_ ? BackwardByFilters(x, w, dy, dx, adds, dw)
                : BackwardByTiles(x, w, dy, dx, adds, dw);
  }

 private:
  static Scratch& Own() {
    thread_local Scratch scratch;
    return scratch;
  }
  static Scratch& Shared() {
    thread_local Scratch scratch;
    return scratch;
  }

  size_t Bytes(int rows, int columns) const {
    return sizeof(float) * points_ * Points{nullptr, rows, columns}.stride();
  }

  /// Each block's points are dense by themselves, with room for their padding.
  int64_t PackedAt(int64_t output) const {
    return output * points_ * (s_.in_channels + 4);
  }
  Points Packed(Range block) const {
    return {At(packed_, type_, PackedAt(block.begin)), s_.in_channels,
            Length(block), type_};
  }

  /// Points of these shapes, in rows and columns.
  template <size_t kCount>
  std::array<Points, kCount> Room(Scratch& scratch,
                                  const int (&shapes)[kCount][2]) const {
    std::vector<size_t> sizes;
    for (const auto& [rows, columns] : shapes) {
      sizes.push_back(Bytes(rows, columns));
    }
    const std::vector<float*> arrays = scratch.Arrays(sizes);
    std::array<Points, kCount> room;
    for (size_t i = 0; i < kCount; ++i) {
      room[i] = {arrays[i], shapes[i][0], shapes[i][1], type_};
    }
    return room;
  }

  template <typename Body>
  void ForEachBlock(int channels, int share, const Body& body) const {
    InPieces(ShareOf(channels, threads_, share, kChannels), Panels::kWidth,
             kChannels, body);
  }

  Points ApplyToAll(const Tiling& tiling, const void* images) const {
    const Points all = Room(Shared(), {{tiles_, tiling.channels}})[0];
    ForEachShare(threads_, [&](int i) {
      const Range tiles = ShareOf(tiles_, threads_, i);
      Kernels().apply(tiling, tiles, images, all, tiles.begin);
    });
    return all;
  }

  /// The same room, for sums.
  static Points InFloats(Points room) {
    room.type = Type::kFloat;
    return room;
  }

  void Products(const Points& tiles, const Points& filters,
                const Points& result) const {
    for (int point = 0; point < points_; ++point) {
      Multiply(tiles.matrix(point), filters.panels(point),
               result.matrix(point));
    }
  }

  void SumOverTiles(const Points& outputs, const Points& inputs,
                    const Points& filters, bool adds) const {
    for (int point = 0; point < points_; ++point) {
      SumOverRows(outputs.matrix(point), inputs.matrix(point),
                  filters.matrix(point), adds);
    }
  }

  /// Calls body(some rows, their tiling, room for them). The
  /// rows come in pairs, as panels of bfloats take them.
  template <typename Body>
  void InFilterRows(Range rows, int columns, const Body& body) const {
    constexpr int kRows = 16;
    const size_t row = sizeof(float) * taps_ * columns;
    const auto room = HostScratch({kRows * row});
    const Tiling tiling{
        winograd::kFilter, s_.kernel[0], s_.stride[0], Type::kFloat,
        columns,           s_.kernel,    {0, 0},       {1, 1}};
    InPieces(rows, kRows, 2, [&](Range some) { body(some, tiling, room[0]); });
  }

  int64_t FilterAt(int64_t out, int in) const {
    return (out * s_.in_channels + in) * taps_;
  }

  /// A block's runs of filters are too short for the hardware to fetch ahead.
  void FetchFilters(const float* w, int output, Range block) const {
    if (output >= s_.out_channels) return;
    for (int i = 0; i < taps_ * Length(block); i += Panels::kLine) {
      __builtin_prefetch(w + FilterAt(output, block.begin) + i, 0, 2);
    }
  }

  /// Writes some rows of a matrix of (input, output in the block).
  void ForwardFilters(const float* w, Range inputs, Range block,
                      const Points& filters) const {
    const int size = Length(block);
    InFilterRows(inputs, size, [&](Range some, auto& tiling, float* room) {
      TransposeFloats(size, Length(some) * taps_,
                      w + FilterAt(block.begin, some.begin), FilterAt(1, 0),
                      room, size);
      Kernels().apply(tiling, {0, Length(some)}, room, filters, some.begin);
    });
  }

  /// Writes some rows of a matrix of (output, input in the block).
  void BackwardFilters(const float* w, Range outputs, Range block,
                       const Points& filters) const {
    const int size = Length(block);
    InFilterRows(outputs, size, [&](Range some, auto& tiling, float* room) {
      for (int i = 0; i < Length(some); ++i) {
        FetchFilters(w, some.begin + i + 2, block);
        TransposeFloats(size, taps_, w + FilterAt(some.begin + i, block.begin),
                        taps_, room + i * taps_ * size, size);
      }
      Kernels().apply(tiling, {0, Length(some)}, room, filters, some.begin);
    });
  }

  /// Adds the adjoint of BackwardFilters to dw.
  void AddFilters(const Points& filters, Range outputs, Range block,
                  float* dw) const {
    const int size = Length(block);
    InFilterRows(outputs, size, [&](Range some, auto& tiling, float* room) {
      Kernels().adjoint(tiling, {0, Length(some)}, filters, {}, room,
                        some.begin);
      for (int i = 0; i < Length(some); ++i) {
        FetchFilters(dw, some.begin + i + 2, block);
        AddTransposed(taps_, size, room + i * taps_ * size,
                      dw + FilterAt(some.begin + i, block.begin));
      }
    });
  }

  void BackwardByFilters(const void* x, const float* w, const void* dy,
                         void* dx, bool adds, float* dw) const {
    const Range tiles{0, tiles_}, all{0, s_.out_channels};
    const Points outputs = ApplyToAll(y_, dy);
    ForEachShare(threads_, [&](int i) {
      ForEachBlock(s_.in_channels, i, [&](Range block) {
        const auto [inputs, filters] =
            Room(Own(), {{tiles_, Length(block)}, {all.end, Length(block)}});
        if (dx) {
          BackwardFilters(w, all, block, filters);
          Products(outputs, filters, InFloats(inputs));
          Kernels().adjoint(x_, tiles, InFloats(inputs), {nullptr, adds},
                            At(dx, s_.type, block.begin), 0);
        }
        if (dw) {
          Kernels().apply(x_, tiles, At(x, s_.type, block.begin), inputs, 0);
          SumOverTiles(outputs, inputs, InFloats(filters), false);
          AddFilters(InFloats(filters), all, block, dw);
        }
      });
    });
  }

  void BackwardByTiles(const void* x, const float* w, const void* dy, void* dx,
                       bool adds, float* dw) const {
    const int in = s_.in_channels, out = s_.out_channels;
    // Whole images, since an image's tiles overlap in dx.
    const int shares = std::min(threads_, s_.images);
    const std::vector<float*> arrays =
        Shared().Arrays(std::vector(1 + shares, Bytes(out, in)));
    const Points filters{arrays[shares], out, in, type_};
    ForEachShare(dx ? threads_ : 0, [&](int i) {
      BackwardFilters(w, ShareOf(out, threads_, i, 2), {0, in}, filters);
    });
    ForEachShare(shares, [&](int i) {
      const Range own = ShareOf(tiles_, shares, i, tiles_ / s_.images);
      InPieces(own, chunk_, 1, [&](Range tiles) {
        const auto [inputs, outputs] =
            Room(Own(), {{Length(tiles), in}, {Length(tiles), out}});
        Kernels().apply(y_, tiles, dy, outputs, 0);
        if (dx) {
          Products(outputs, filters, InFloats(inputs));
          Kernels().adjoint(x_, tiles, InFloats(inputs), {nullptr, adds}, dx,
                            0);
        }
        if (dw) {
          Kernels().apply(x_, tiles, x, inputs, 0);
          SumOverTiles(outputs, inputs, {arrays[i], out, in},
                       tiles.begin > own.begin);
        }
      });
    });
    ForEachShare(dw ? threads_ : 0, [&](int i) {
      for (int share = 0; share < shares; ++share) {
        AddFilters({arrays[share], out, in}, ShareOf(out, threads_, i, 2),
                   {0, in}, dw);
      }
    });
  }

  ConvShape s_;
  Tiling x_, y_;
  int taps_, points_, tiles_, threads_, chunk_;
  Type type_;  // Of the factors.
  bool by_filters_;
  float* packed_ = nullptr;
};

}  // namespace

double WinogradSpeedup(const ConvShape& s) {
  const bool dense = s.stride == Pair{1, 1} &&
                     (s.kernel == Pair{3, 3} || s.kernel == Pair{5, 5});
  // Without padding, a last row of the input could lie in no window.
  const bool strided = s.stride == Pair{2, 2} && s.kernel == Pair{3, 3} &&
                       std::min(s.pad[0], s.pad[1]) > 0;
  const bool possible =
      (dense || strided) && s.groups == 1 && s.dilation == Pair{1, 1} &&
      s.in_channels % kChannels == 0 && s.out_channels % kChannels == 0;
  if (!possible) return 0;
  // Costs in multiplications for each pair of channels. Measured: transforming
  // a value costs about 12, and a filter's point, which misses the cache, 30.
  // A packed one is only read, from memory or, if they are few, from the cache.
  const double tiles = 1.0 * s.images * TilesOf(s)[0] * TilesOf(s)[1];
  const double transforms = 12.0 / s.in_channels + 12.0 / s.out_channels;
  const double direct =
      1.0 * s.images * s.out[0] * s.out[1] * s.kernel[0] * s.kernel[1];
  const double filters = StaysInCache(s) ? 4 : s.packed ? 18 : 30;
  const double slower = FactorType(s) == s.type ? 1 : 1.5;
  return direct / (slower * PointsOf(s) * (tiles * (1 + transforms) + filters));
}

std::unique_ptr<Convolver> MakeWinogradConvolver(const ConvShape& shape) {
  return std::make_unique<WinogradConvolver>(shape);
}

}  // namespace caffe::engine
