#ifndef CAFFE_LAYERS_ROWS_HPP_
#define CAFFE_LAYERS_ROWS_HPP_

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "caffe/blob.hpp"
#include "caffe/proto/caffe.pb.h"
#include "caffe/replicas.hpp"
#include "caffe/syncedmem.hpp"
#include "kernels/center_loss/rule.hpp"
#include "kernels/rows.hpp"

// For a layer made of row kernels (kernels/rows.hpp). Everything here is on
// the device of Caffe's mode, so the layer's Forward_cpu and Backward_cpu serve
// both: Caffe calls them in GPU mode too if there is nothing else.
namespace caffe::rows {

/// Labels are floats, which count exactly up to here.
constexpr int kMostClasses = 1 << 24;

inline bool OnGpu() { return Caffe::mode() == Caffe::GPU; }

template <typename Kernel>
void Run(int rows, int width, const Kernel& kernel) {
#ifndef CPU_ONLY
  if (OnGpu()) return kernels::RunRowsOnGpu(kernel, rows, width);
#endif
  kernels::RunRowsOnCpu(kernel, rows, width);
}

template <typename T>
const T* Data(const Blob<T>* blob) {
  return OnGpu() ? blob->gpu_data() : blob->cpu_data();
}
template <typename T>
const T* Diff(const Blob<T>* blob) {
  return OnGpu() ? blob->gpu_diff() : blob->cpu_diff();
}
template <typename T>
T* MutableData(Blob<T>* blob) {
  return OnGpu() ? blob->mutable_gpu_data() : blob->mutable_cpu_data();
}
template <typename T>
T* MutableDiff(Blob<T>* blob) {
  return OnGpu() ? blob->mutable_gpu_diff() : blob->mutable_cpu_diff();
}

/// As caffe_copy, but on all threads.
template <typename T>
void Copy(int count, const T* from, T* to);

/// c = a b, all row-major, where c is m x n and a flag transposes.
template <typename T>
void Multiply(bool flip_a, bool flip_b, int m, int n, int k, const T* a,
              const T* b, T* c);

/// Refuses unless the second bottom has one label for each row of the first.
template <typename T>
void CheckOneLabelEach(const vector<Blob<T>*>& bottom);

/// For a Backward that reads what the Forward of a bottom of shape `seen` left.
template <typename T>
void CheckForwardRan(const vector<int>& seen, const Blob<T>& bottom) {
  REFUSE_IF(seen != bottom.shape())
      << "Backward needs a Forward that succeeded on this batch. Run forward "
      << "first.";
}

/// Refuses a label that is neither one of `classes` nor the layer's ignored
/// one.
template <typename T>
kernels::LabelSet CheckedLabels(const LayerParameter& layer,
                                const Blob<T>& labels, int classes);

/// The values of all ranks, in rank order; outside a step, only this rank's.
template <typename T>
struct Gathered {
  Gathered(const T* own, size_t count) {
    const auto parts = Replicas::Gather(
        {reinterpret_cast<const char*>(own), count * sizeof(T)});
    for (const std::string& part : parts) {
      starts.push_back(values.size());
      values.resize(values.size() + part.size() / sizeof(T));
      std::memcpy(values.data() + starts.back(), part.data(),
                  (values.size() - starts.back()) * sizeof(T));
    }
  }

  std::vector<T> values;
  std::vector<size_t> starts;  // Of each rank's values.
};

/// The class of each row on every rank, or kIgnored. The labels were checked.
template <typename T>
Gathered<int> GatherClasses(const Blob<T>& labels, kernels::LabelSet set) {
  std::vector<int> own(labels.count());
  std::transform(labels.cpu_data(), labels.cpu_data() + own.size(), own.begin(),
                 [&](T label) { return set.ClassOf(label); });
  return {own.data(), own.size()};
}

/// Values of any plain type, on the host or the device.
template <typename T>
class Array {
 public:
  size_t size() const { return size_; }

  /// Keeps the values. A steady size allocates nothing.
  Array& Resize(size_t size) {
    if (size * sizeof(T) > memory_->size()) {
      // Room to spare once it has had to grow, since it may again.
      auto larger = std::make_unique<SyncedMemory>(
          (size + (size_ ? size / 8 : 0)) * sizeof(T));
      if (size_) {
        std::copy_n(host(), size_, static_cast<T*>(larger->mutable_cpu_data()));
      }
      memory_ = std::move(larger);
    }
    size_ = size;
    return *this;
  }

  void Assign(const std::vector<T>& values) {
    std::copy(values.begin(), values.end(),
              Resize(values.size()).mutable_host());
  }

  const T* host() { return static_cast<const T*>(memory_->cpu_data()); }
  T* mutable_host() { return static_cast<T*>(memory_->mutable_cpu_data()); }
  const T* data() {
    return OnGpu() ? static_cast<const T*>(memory_->gpu_data()) : host();
  }
  T* mutable_data() {
    return OnGpu() ? static_cast<T*>(memory_->mutable_gpu_data())
                   : mutable_host();
  }

 private:
  size_t size_ = 0;
  std::unique_ptr<SyncedMemory> memory_ =
      std::make_unique<SyncedMemory>(sizeof(T));
};

}  // namespace caffe::rows

#endif  // CAFFE_LAYERS_ROWS_HPP_
