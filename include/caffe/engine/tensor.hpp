// A blob's data or diff on its way between two operations, in whichever layout
// and type suits them.

#ifndef CAFFE_ENGINE_TENSOR_HPP_
#define CAFFE_ENGINE_TENSOR_HPP_

#include <climits>
#include <functional>
#include <memory>
#include <vector>

#include "caffe/blob.hpp"
#include "caffe/engine/device.hpp"

namespace caffe::engine {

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

/// The default is Caffe's own: NCHW, in float.
struct Format {
  bool channels_last = false;
  Type type = Type::kFloat;
};

class Emitter;
struct Tensor;
/// Each is written by one instruction. Null stands for one that is left out.
using Value = std::shared_ptr<Tensor>;

struct Tensor {
  /// NCHW and NHWC are the same if there is one channel or one pixel.
  bool Has(Format other) const {
    return format.type == other.type &&
           (format.channels_last == other.channels_last || dims.channels == 1 ||
            dims.pixels == 1);
  }
  size_t bytes() const { return dims.count() * SizeOf(format.type); }
  ChannelLayout by_channel() const {
    return {dims.images * dims.pixels, dims.channels, format.type};
  }
  ChannelLayout flat() const {
    return {static_cast<int>(dims.count()), 1, format.type};
  }

  Dims dims;
  Format format;
  /// If set, the tensor is this blob's data or diff. Otherwise it is in the
  /// pool.
  Blob<float>* blob = nullptr;
  bool diff = false;

  /// The first layer whose backward pass reads it, and so the last to run.
  int saved_for = kNotSaved;
  static constexpr int kNotSaved = INT_MAX;
  /// If set, a backward pass may save `sources` and make the tensor again.
  std::function<Value(Emitter&)> recompute;
  std::vector<Value> sources;

  // The executor sets these while the tensor lives.
  Memory memory;
  void* address = nullptr;
};

/// For use while an instruction runs.
template <typename T = void>
T* Address(const Value& value) {
  return value ? static_cast<T*>(value->address) : nullptr;
}

/// Tells whether anyone, such as a script, may have written to a blob since.
class Stamp {
 public:
  explicit Stamp(const Blob<float>& blob)
      : blob_(&blob),
        memory_(blob.data()),
        writes_(blob.data()->writes()),
        exposed_(IsExposed()) {}

  bool Holds() const {
    return !exposed_ && blob_->data() == memory_ &&
           memory_->writes() == writes_;
  }

 private:
  /// A NumPy view, or the lender of borrowed memory, can write uncounted.
  bool IsExposed() const {
    const long owners = memory_->cpu_owner().use_count();
    return owners > 1 ||
           (!owners && memory_->head() == SyncedMemory::HEAD_AT_CPU);
  }

  const Blob<float>* blob_;
  shared_ptr<SyncedMemory> memory_;
  size_t writes_;
  bool exposed_;
};

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_TENSOR_HPP_
