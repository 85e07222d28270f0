// A canvas holds a block of planes in the shape (row, column, plane), so that
// one vector instruction works on the same pixel of each, whatever their size.

#ifndef CAFFE_ENGINES_CANVAS_HPP_
#define CAFFE_ENGINES_CANVAS_HPP_

#include <cstdint>
#include <vector>

#include "caffe/engines/parallel.hpp"

namespace caffe::engines {

constexpr int kBlock = 16;

/// Where each pixel of a plane is on the canvas, in floats.
using Places = std::vector<int64_t>;

/// For a plane whose corner is at (top, left) of a canvas `columns` wide.
inline Places PlacesFor(int height, int width, int top, int left, int columns) {
  Places places(int64_t{height} * width);
  for (int64_t h = 0; h < height; ++h) {
    for (int w = 0; w < width; ++w) {
      places[h * width + w] = ((h + top) * columns + w + left) * kBlock;
    }
  }
  return places;
}

using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));

CAFFE_INLINE void Transpose(Eight (&v)[8]) {
  using Order = int __attribute__((vector_size(32)));
  Eight a[8], b[8];
  for (int i = 0; i < 8; i += 2) {
    a[i] = __builtin_shuffle(v[i], v[i + 1], Order{0, 8, 1, 9, 4, 12, 5, 13});
    a[i + 1] =
        __builtin_shuffle(v[i], v[i + 1], Order{2, 10, 3, 11, 6, 14, 7, 15});
  }
  for (int i = 0; i < 4; ++i) {
    const int k = i / 2 * 4 + i % 2;
    b[2 * i] =
        __builtin_shuffle(a[k], a[k + 2], Order{0, 1, 8, 9, 4, 5, 12, 13});
    b[2 * i + 1] =
        __builtin_shuffle(a[k], a[k + 2], Order{2, 3, 10, 11, 6, 7, 14, 15});
  }
  for (int i = 0; i < 4; ++i) {
    v[i] = __builtin_shuffle(b[i], b[i + 4], Order{0, 1, 2, 3, 8, 9, 10, 11});
    v[i + 4] =
        __builtin_shuffle(b[i], b[i + 4], Order{4, 5, 6, 7, 12, 13, 14, 15});
  }
}

/// Copies `count` planes, at most kBlock, to the canvas.
CAFFE_INLINE void Paint(const Places& where, int count, const float* planes,
                        float* canvas) {
  const int64_t pixels = where.size(), *places = where.data();
  for (int c = 0; c < count; c += 8) {
    int64_t i = 0;
    for (; c + 8 <= count && i + 8 <= pixels; i += 8) {
      Eight v[8];
      for (int k = 0; k < 8; ++k) {
        v[k] = *reinterpret_cast<const Eight*>(planes + (c + k) * pixels + i);
      }
      Transpose(v);
      for (int k = 0; k < 8; ++k) {
        *reinterpret_cast<Eight*>(canvas + places[i + k] + c) = v[k];
      }
    }
    for (; i < pixels; ++i) {
      for (int k = 0; k < 8 && c + k < count; ++k) {
        canvas[places[i] + c + k] = planes[(c + k) * pixels + i];
      }
    }
  }
}

/// Copies or adds the canvas to `count` planes.
template <bool kAdd = false>
CAFFE_INLINE void Lift(const Places& where, int count, const float* canvas,
                       float* planes) {
  const int64_t pixels = where.size(), *places = where.data();
  for (int c = 0; c < count; c += 8) {
    int64_t i = 0;
    for (; c + 8 <= count && i + 8 <= pixels; i += 8) {
      Eight v[8];
      for (int k = 0; k < 8; ++k) {
        v[k] = *reinterpret_cast<const Eight*>(canvas + places[i + k] + c);
      }
      Transpose(v);
      for (int k = 0; k < 8; ++k) {
        Eight* out = reinterpret_cast<Eight*>(planes + (c + k) * pixels + i);
        *out = kAdd ? *out + v[k] : v[k];
      }
    }
    for (; i < pixels; ++i) {
      for (int k = 0; k < 8 && c + k < count; ++k) {
        float& out = planes[(c + k) * pixels + i];
        out = (kAdd ? out : -0.f) + canvas[places[i] + c + k];
      }
    }
  }
}

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_CANVAS_HPP_
