// The transforms of Winograd's minimal filtering, for 4 x 4 outputs a tile
// (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).
//
// For a kernel of side r, a window d of input, filter or output becomes the
// (r + 3) x (r + 3) points M d M', with one matrix M for each of those roles.

#ifndef CAFFE_ENGINES_WINOGRAD_TRANSFORM_HPP_
#define CAFFE_ENGINES_WINOGRAD_TRANSFORM_HPP_

#include <cstdint>

#include "caffe/engines/convolver.hpp"
#include "caffe/engines/device.hpp"

namespace caffe::engines::winograd {

constexpr int kStep = 4;    ///< Outputs along a tile's side.
constexpr int kLanes = 16;  ///< Channels come in multiples of this.

constexpr int Side(int kernel) { return kernel + kStep - 1; }

enum Role { kInput, kFilter, kOutput };

/// Images with the channels last, padded and cut into windows, which are
/// numbered through the batch. A filter is an image of one tile.
struct Tiling {
  Role role;
  int kernel;  ///< 3 or 5.
  Type type;
  int channels;
  Pair size, pad, tiles;
};

/// For each point a dense matrix, with a row for each tile.
struct Points {
  float* values;
  int rows, columns;

  /// An odd number of cache lines, or a tile's points would share a cache set.
  int64_t stride() const { return (int64_t{rows} * columns) | kLanes; }
};

/// What follows an output tile: see ConvShape.
struct Finish {
  const float* bias = nullptr;
  bool adds = false;
  float slope = 1;
};

/// Writes `tiles` to the rows of `points` from `row` on. It takes as many
/// channels as `points` has columns, from where `images` points.
void Apply(const Tiling& tiling, Range tiles, const void* images,
           const Points& points, int row);

/// The adjoint of Apply, which overwrites the images. Input windows overlap, so
/// an image's tiles must come in order.
void Adjoint(const Tiling& tiling, Range tiles, const Points& points,
             const Finish& finish, void* images, int row = 0);

}  // namespace caffe::engines::winograd

#endif  // CAFFE_ENGINES_WINOGRAD_TRANSFORM_HPP_
