#include "caffe/engine/cpu/im2col.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/compiler.hpp"

namespace caffe::engine {
namespace {

/// Copies an even number of bytes. The first layer's runs are too short to
/// repay a call, so they go as two pieces of a fixed size, which may overlap.
template <size_t kSize = 64>
KERNELS_INLINE void CopyRun(char* to, const char* from, size_t bytes) {
  if (kSize == 64 && bytes > 2 * kSize) {
    std::memcpy(to, from, bytes);
  } else if (bytes >= kSize) {
    std::memcpy(to, from, kSize);
    std::memcpy(to + bytes - kSize, from + bytes - kSize, kSize);
  } else if constexpr (kSize > 2) {
    CopyRun<kSize / 2>(to, from, bytes);
  }
}

/// One group's part of the patches of one row of an image's outputs.
KERNELS_SIMD_CLONES void GatherRow(const ConvShape s, int row,
                                   const char* image, char* patches) {
  const int64_t pixel = s.in_channels * SizeOf(s.type);
  const int64_t own = pixel / s.groups, line = s.kernel[1] * own;
  const int64_t patch = s.groups * s.kernel[0] * line;
  for (int i = 0; i < s.kernel[0]; ++i) {
    const int h = row * s.stride[0] - s.pad[0] + i * s.dilation[0];
    const bool inside = h >= 0 && h < s.in[0];
    char* to = patches + i * line;
    for (int column = 0; column < s.out[1]; ++column, to += patch) {
      const int left = column * s.stride[1] - s.pad[1];
      const int64_t at = (int64_t{h} * s.in[1] + left) * pixel;
      if (inside && s.groups == 1 && s.dilation[1] == 1 && left >= 0 &&
          left + s.kernel[1] <= s.in[1]) {
        CopyRun(to, image + at, line);
        continue;
      }
      std::memset(to, 0, line);
      for (int j = 0; inside && j < s.kernel[1]; ++j) {
        const int step = j * s.dilation[1];
        if (left + step < 0 || left + step >= s.in[1]) continue;
        CopyRun(to + j * own, image + (at + step * pixel), own);
      }
    }
  }
}

/// For each input along an axis, the offsets of its copies among the patches.
std::vector<std::vector<int64_t>> Copies(const ConvShape& s, int axis,
                                         int64_t per_output, int64_t per_tap) {
  std::vector<std::vector<int64_t>> copies(s.in[axis]);
  for (int output = 0; output < s.out[axis]; ++output) {
    for (int tap = 0; tap < s.kernel[axis]; ++tap) {
      const int at =
          output * s.stride[axis] - s.pad[axis] + tap * s.dilation[axis];
      if (at < 0 || at >= s.in[axis]) continue;
      copies[at].push_back(output * per_output + tap * per_tap);
    }
  }
  return copies;
}

template <typename T>
KERNELS_SIMD_CLONES void SumPixel(int channels,
                                  const std::vector<int64_t>& rows,
                                  const std::vector<int64_t>& columns,
                                  const float* patches, T* x, bool adds) {
  constexpr int kBlock = 64;
  const auto sum_block = [&](int first, int size) KERNELS_INLINED {
    float sums[kBlock] = {};
    for (int c = 0; adds && c < size; ++c) sums[c] = Load((x + first)[c]);
    for (const int64_t row : rows) {
      for (const int64_t column : columns) {
        const float* copy = patches + row + column + first;
#pragma omp simd
        for (int c = 0; c < size; ++c) sums[c] += copy[c];
      }
    }
#pragma omp simd
    for (int c = 0; c < size; ++c) Store(sums[c], (x + first)[c]);
  };
  int first = 0;
  for (; first + kBlock <= channels; first += kBlock) sum_block(first, kBlock);
  if (first < channels) sum_block(first, channels - first);
}

}  // namespace

void Im2Col(const ConvShape& s, int images, const void* x, void* patches) {
  const int64_t rows = int64_t{images} * s.out[0];
  const int64_t each =
      int64_t{s.out[1]} * s.kernel[0] * s.kernel[1] * s.in_channels;
  ParallelFor(rows, rows * each, [&](int64_t i) {
    for (int g = 0; g < s.groups; ++g) {
      const int64_t image =
          i / s.out[0] * s.in_image() + g * s.in_channels / s.groups;
      GatherRow(
          s, i % s.out[0], static_cast<const char*>(At(x, s.type, image)),
          static_cast<char*>(
              At(patches, s.type, i * each + g * each / s.out[1] / s.groups)));
    }
  });
}

void Col2Im(const ConvShape& s, int images, const float* patches, void* x,
            bool adds) {
  const int64_t own = s.in_channels / s.groups, line = s.kernel[1] * own;
  const int64_t patch = s.groups * s.kernel[0] * line;
  const auto rows = Copies(s, 0, s.out[1] * patch, line);
  const auto columns = Copies(s, 1, patch, own);
  WithType(s.type, [&](auto type) {
    ParallelFor(images * s.in[0], images * s.in_image(), [&](int64_t i) {
      const float* image = patches + i / s.in[0] * s.out[0] * s.out[1] * patch;
      auto* to = static_cast<decltype(type)*>(x) + i * s.in[1] * s.in_channels;
      for (int w = 0; w < s.in[1]; ++w) {
        for (int g = 0; g < s.groups; ++g, to += own) {
          SumPixel(own, rows[i % s.in[0]], columns[w],
                   image + g * s.kernel[0] * line, to, adds);
        }
      }
    });
  });
}

}  // namespace caffe::engine
