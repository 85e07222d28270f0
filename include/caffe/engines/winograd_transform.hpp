// The transforms of Winograd's minimal filtering, for 4 x 4 outputs a tile
// (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).
//
// For a kernel of side r, a window d of input, filter or output becomes the
// (r + 3) x (r + 3) points M d M', with one matrix M for each of those roles.

#ifndef CAFFE_ENGINES_WINOGRAD_TRANSFORM_HPP_
#define CAFFE_ENGINES_WINOGRAD_TRANSFORM_HPP_

#include <array>
#include <cstddef>
#include <cstdint>

#include "caffe/engines/canvas.hpp"

namespace caffe::engines {

class WinogradTransform {
 public:
  enum Role { kInput, kFilter, kOutput };
  using Pair = std::array<int, 2>;

  static constexpr int kStep = 4;  ///< Outputs along a tile's side.

  /// For images of shape (channels, size), padded and cut into `tiles` windows.
  /// `kernel` is 3 or 5. Filters are images of one tile.
  WinogradTransform(Role role, int kernel, int channels, Pair size, Pair pad,
                    Pair tiles);

  int points() const;
  /// The floats from one row of a point's matrix to the next: whole blocks.
  int row() const { return geometry_.row; }
  /// The floats from one point's matrix to the next, for `count` images.
  int64_t stride(int count) const;
  /// The bytes of the points of `count` images.
  size_t size(int count) const {
    return sizeof(float) * points() * stride(count);
  }
  /// The bytes of scratch that a call needs.
  size_t scratch_size() const;

  /// Writes the points, in the shape (point, image and tile, channel).
  void Apply(int count, const float* images, float* points,
             float* scratch) const;

  /// The adjoint of Apply, plus a bias for each channel unless that is null.
  /// It adds to filters and overwrites other images.
  void Adjoint(int count, const float* points, const float* bias, float* images,
               float* scratch) const;

  struct Geometry {
    int channels, row;
    Pair tiles;
    int64_t canvas_row, canvas_size;  // In floats.
    Places places;
  };

 private:
  Role role_;
  int kernel_;
  Geometry geometry_;
};

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_WINOGRAD_TRANSFORM_HPP_
