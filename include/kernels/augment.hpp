#ifndef KERNELS_AUGMENT_HPP_
#define KERNELS_AUGMENT_HPP_

#include <cstdint>
#include <vector>

namespace kernels {

/// Turns a record's planes into a row of a batch. docs/caffe.md gives the
/// range of each change; they apply in the order of the members.
struct Augmenter {
  int channels, height, width;
  std::vector<float> mean;  // Of each channel.
  float scale;
  bool affine = false, colour = false, mirror = false, crop = false,
       erase = false;

  int size() const { return channels * height * width; }
  bool changes() const { return affine || colour || mirror || crop || erase; }

  /// The result depends on `image` and `key` alone. Pixels run from 0 to 255,
  /// and colours are B, G, R.
  template <typename Pixel>
  void Apply(const Pixel* image, uint64_t key, float* out) const;
};

}  // namespace kernels

#endif  // KERNELS_AUGMENT_HPP_
