// A blob's data or diff on its way between two operations, in whichever layout
// and type suits them.

#ifndef CAFFE_ENGINE_TENSOR_HPP_
#define CAFFE_ENGINE_TENSOR_HPP_

#include <functional>

#include "caffe/blob.hpp"
#include "caffe/engine/device.hpp"

namespace caffe::engine {

inline bool OnGpu() { return Caffe::mode() == Caffe::GPU; }

// A blob's memory on the device of Caffe's current mode.

inline const float* Data(const Blob<float>& blob) {
  return OnGpu() ? blob.gpu_data() : blob.cpu_data();
}

inline float* MutableData(Blob<float>& blob) {
  return OnGpu() ? blob.mutable_gpu_data() : blob.mutable_cpu_data();
}

inline float* MutableDiff(Blob<float>& blob) {
  return OnGpu() ? blob.mutable_gpu_diff() : blob.mutable_cpu_diff();
}

/// A blob seen as (axis 0, axis 1, the rest).
struct Dims {
  int images = 0, channels = 0, pixels = 0;

  int64_t count() const { return int64_t{images} * channels * pixels; }
  bool operator==(const Dims& other) const {
    return images == other.images && channels == other.channels &&
           pixels == other.pixels;
  }
};

inline Dims DimsOf(const Blob<float>& blob) {
  if (blob.num_axes() < 2) return {blob.count(), 1, 1};
  return {blob.shape(0), blob.shape(1), blob.count(2)};
}

/// The default is Caffe's form.
struct Format {
  bool channels_last = false;
  Type type = Type::kFloat;
};

struct Tensor {
  enum Home {
    kPool,
    kBlob,       ///< To be read only.
    kDoomedBlob  ///< And about to be overwritten, by a layer in place.
  };

  /// A view of a blob's data or diff.
  static Tensor Of(const Blob<float>& blob, bool diff, bool writable);
  static Tensor New(Device& device, Dims dims, Format format);

  explicit operator bool() const { return memory != nullptr; }
  void* values() const { return memory.get(); }
  float* floats() const { return static_cast<float*>(values()); }

  bool Has(Format other) const;
  /// Whether nobody else will read it, so that it may be overwritten.
  bool spare() const { return home == kPool && memory.use_count() == 1; }
  /// For a tensor with its channels last.
  ChannelLayout layout() const {
    return {dims.images * dims.pixels, dims.channels, format.type};
  }

  void CopyTo(Device& device, const Tensor& other) const;
  /// Leaves the values in the blob too, in Caffe's form.
  void Show(Device& device, const Blob<float>& blob, bool diff);

  Dims dims;
  Format format;
  Memory memory;
  Home home = kPool;
  const SyncedMemory* shown_in = nullptr;
  /// If set, it makes the same values again, from what is saved in any case.
  std::function<Tensor()> remake;
};

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_TENSOR_HPP_
