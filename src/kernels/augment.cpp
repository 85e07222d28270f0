#include "kernels/augment.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/compiler.hpp"
#include "kernels/random.hpp"

namespace kernels {
namespace {

/// Each change has its own stream, so adding one leaves the others as they are.
class Draws {
 public:
  Draws(uint64_t key, const char* change) : key_(RandomKey(key, change)) {}
  float Between(float low, float high) {
    return low + (high - low) * RandomFraction(Next());
  }
  float Within(float most) { return Between(-most, most); }
  int Below(int count) { return RandomBelow(Next(), count); }

 private:
  uint64_t Next() { return Random(key_, drawn_++); }
  uint64_t key_, drawn_ = 0;
};

/// Where an output pixel comes from, in pixels from the middle.
struct Map {
  float xx, xy, x0, yx, yy, y0;
};

Map DrawMap(Draws draw, int height, int width) {
  const float angle = draw.Within(10 * M_PI / 180), shear = draw.Within(0.15);
  const float across = 1 + draw.Within(0.15), down = 1 + draw.Within(0.15);
  const float x0 = draw.Within(0.075) * width, y0 = draw.Within(0.075) * height;
  const float cos = std::cos(angle), sin = std::sin(angle);
  return {across * cos, shear - sin, x0, sin, down * cos, y0};
}

/// Bilinear, and edge pixels repeat. The arrays are scratch of a plane's size.
KERNELS_SIMD_CLONES void Warp(const float* __restrict from, int channels,
                              int height, int width, Map map,
                              int* __restrict corner, float* __restrict right,
                              float* __restrict lower, float* __restrict to) {
  const int plane = height * width;
  const float last_x = width - 1, last_y = height - 1;
  const int next_x = width > 1, next_y = height > 1 ? width : 0;
  const int most_x = std::max(0, width - 2), most_y = std::max(0, height - 2);
  const float per_width = 1.f / width;
#pragma omp simd
  for (int i = 0; i < plane; ++i) {
    int row = i * per_width;  // The product may round across a row's end.
    row += (i - row * width >= width) - (i < row * width);
    const float u = i - row * width - last_x / 2, v = row - last_y / 2;
    float x = map.xx * u + map.xy * v + map.x0 + last_x / 2;
    float y = map.yx * u + map.yy * v + map.y0 + last_y / 2;
    x = x < 0 ? 0 : x;
    x = x > last_x ? last_x : x;
    y = y < 0 ? 0 : y;
    y = y > last_y ? last_y : y;
    int left = x, top = y;
    left = left > most_x ? most_x : left;
    top = top > most_y ? most_y : top;
    corner[i] = top * width + left;
    right[i] = x - left;
    lower[i] = y - top;
  }
  for (int c = 0; c < channels; ++c, from += plane, to += plane) {
#pragma omp simd
    for (int i = 0; i < plane; ++i) {
      const int at = corner[i], under = at + next_y;
      const float a = from[at] + right[i] * (from[at + next_x] - from[at]);
      const float b =
          from[under] + right[i] * (from[under + next_x] - from[under]);
      to[i] = a + lower[i] * (b - a);
    }
  }
}

KERNELS_SIMD_CLONES void Recolour(Draws draw, int channels, int plane,
                                  float* image) {
  const float brightness = 1 + draw.Within(0.2);
  const float contrast = 1 + draw.Within(0.2),
              saturation = 1 + draw.Within(0.2);
  if (channels == 3) {
    float *b = image, *g = b + plane, *r = g + plane;
#pragma omp simd
    for (int i = 0; i < plane; ++i) {
      const float grey = 0.114f * b[i] + 0.587f * g[i] + 0.299f * r[i];
      b[i] = grey + saturation * (b[i] - grey);
      g[i] = grey + saturation * (g[i] - grey);
      r[i] = grey + saturation * (r[i] - grey);
    }
  }
  const int count = channels * plane;
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += image[i];
  const float middle = sum / count;
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    float value = brightness * (middle + contrast * (image[i] - middle));
    value = value < 0 ? 0 : value;
    image[i] = value > 255 ? 255 : value;
  }
}

/// Mirrors, shifts over black, and standardizes one plane.
template <typename Pixel>
KERNELS_SIMD_CLONES void Place(const Pixel* __restrict from, int height,
                               int width, bool mirror, int dx, int dy,
                               float mean, float scale, float* __restrict to) {
  if (dx || dy) std::fill_n(to, height * width, -mean * scale);
  const int begin = std::max(0, -dx), end = std::min(width, width - dx);
  for (int y = std::max(0, -dy); y < std::min(height, height - dy); ++y) {
    const Pixel* in = from + (y + dy) * width;
    float* out = to + y * width;
    if (mirror) {
      const Pixel* last = in + width - 1;
#pragma omp simd
      for (int x = begin; x < end; ++x) out[x] = (last[-x - dx] - mean) * scale;
    } else {
#pragma omp simd
      for (int x = begin; x < end; ++x) out[x] = (in[x + dx] - mean) * scale;
    }
  }
}

/// Random erasing (Zhong et al., 2017), with the mean, which is 0 here.
void Erase(Draws draw, int channels, int height, int width, float* image) {
  if (draw.Below(2)) return;
  for (int tries = 0; tries < 100; ++tries) {
    const float area = draw.Between(0.02, 0.4) * height * width;
    const float aspect = draw.Between(0.3, 1 / 0.3);
    const int tall = std::lround(std::sqrt(area * aspect));
    const int wide = std::lround(std::sqrt(area / aspect));
    if (tall >= height || wide >= width) continue;
    const int top = draw.Below(height - tall + 1);
    const int left = draw.Below(width - wide + 1);
    for (int c = 0; c < channels; ++c) {
      for (int y = top; y < top + tall; ++y) {
        std::fill_n(image + (c * height + y) * width + left, wide, 0.f);
      }
    }
    return;
  }
}

}  // namespace

template <typename Pixel>
void Augmenter::Apply(const Pixel* image, uint64_t key, float* out) const {
  const int plane = height * width;
  const bool flip = mirror && Draws(key, "mirror").Below(2);
  int dx = 0, dy = 0;
  if (crop) {  // 10 pixels of 128, as in re-identification.
    const int pad = std::max(1L, std::lround(std::min(height, width) / 12.8));
    Draws draw(key, "crop");
    dx = draw.Below(2 * pad + 1) - pad;
    dy = draw.Below(2 * pad + 1) - pad;
  }
  const auto place = [&](const auto* from) {
    const bool moves = flip || dx || dy;  // If not, a plane is one long row.
    for (int c = 0; c < channels; ++c) {
      Place(from + c * plane, moves ? height : 1, moves ? width : plane, flip,
            dx, dy, mean[c], scale, out + c * plane);
    }
  };
  if (affine || colour) {
    thread_local std::vector<float> changed, weights;
    thread_local std::vector<int> corners;
    changed.resize(size());
    Place(image, 1, size(), false, 0, 0, 0, 1, affine ? out : changed.data());
    if (affine) {
      corners.resize(plane);
      weights.resize(2 * size_t(plane));
      Warp(out, channels, height, width,
           DrawMap(Draws(key, "affine"), height, width), corners.data(),
           weights.data(), weights.data() + plane, changed.data());
    }
    if (colour) Recolour(Draws(key, "colour"), channels, plane, changed.data());
    place(changed.data());
  } else {
    place(image);
  }
  if (erase) Erase(Draws(key, "erase"), channels, height, width, out);
}

template void Augmenter::Apply(const uint8_t*, uint64_t, float*) const;
template void Augmenter::Apply(const float*, uint64_t, float*) const;

}  // namespace kernels
