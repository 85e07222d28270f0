// The transforms of Winograd's minimal filtering, for 4 x 4 outputs a tile
// (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).
//
// For a kernel of side r, a window d of input, filter or output becomes the
// (r + 3) x (r + 3) points M d M', with one matrix M for each of those roles.
// With a stride of 2, a side of 3 acts as one of 2 on the even inputs and one
// of 1 on the odd, which take 5 and 4 points.

#ifndef CAFFE_ENGINE_CPU_WINOGRAD_TRANSFORM_HPP_
#define CAFFE_ENGINE_CPU_WINOGRAD_TRANSFORM_HPP_

#include <cstdint>

#include "caffe/engine/convolver.hpp"
#include "caffe/engine/cpu/gemm.hpp"
#include "caffe/engine/device.hpp"

namespace caffe::engine::winograd {

constexpr int kStep = 4;                  ///< Outputs along a tile's side.
constexpr int kChannels = Panels::kLine;  ///< They come in multiples of this.

/// The inputs along a tile's side, and as many points.
constexpr int Side(int kernel, int stride) {
  return kernel + (kStep - 1) * stride;
}

enum Role { kInput, kFilter, kOutput };

/// Images with the channels last, padded and cut into windows, which are
/// numbered through the batch. A filter is an image of one tile.
struct Tiling {
  Role role;
  int kernel, stride;  ///< 3 and 1, 5 and 1, or 3 and 2.
  Type type;
  int channels;
  Pair size, pad, tiles;
};

/// For each point a dense matrix, with a row for each tile. The filters' are
/// written as panels, and an adjoint reads only floats.
struct Points {
  void* values;
  int rows, columns;
  Type type = Type::kFloat;

  /// An odd number of cache lines, or a tile's points would share a cache set.
  int64_t stride() const {
    const int line = 64 / SizeOf(type);
    return (CeilDiv(int64_t{rows} * columns, line) | 1) * line;
  }
  Matrix matrix(int point) const {
    return {At(values, type, point * stride()), rows, columns, columns, type};
  }
  Panels panels(int point) const {
    return {static_cast<float*>(At(values, type, point * stride())), rows,
            columns, type};
  }
};

}  // namespace caffe::engine::winograd

#endif  // CAFFE_ENGINE_CPU_WINOGRAD_TRANSFORM_HPP_
