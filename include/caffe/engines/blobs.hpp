// A blob's memory, and the Device to go with it, in Caffe's current mode.

#ifndef CAFFE_ENGINES_BLOBS_HPP_
#define CAFFE_ENGINES_BLOBS_HPP_

#include "caffe/blob.hpp"
#include "caffe/engines/device.hpp"

namespace caffe::engines {

inline bool OnGpu() { return Caffe::mode() == Caffe::GPU; }

inline const Device& CurrentDevice() {
#ifdef CPU_ONLY
  if (OnGpu()) NO_GPU;
#else
  if (OnGpu()) return GpuDevice();
#endif
  return CpuDevice();
}

inline const float* Data(const Blob<float>& blob) {
  return OnGpu() ? blob.gpu_data() : blob.cpu_data();
}

inline const float* Diff(const Blob<float>& blob) {
  return OnGpu() ? blob.gpu_diff() : blob.cpu_diff();
}

inline float* MutableData(Blob<float>& blob) {
  return OnGpu() ? blob.mutable_gpu_data() : blob.mutable_cpu_data();
}

inline float* MutableDiff(Blob<float>& blob) {
  return OnGpu() ? blob.mutable_gpu_diff() : blob.mutable_cpu_diff();
}

/// A blob seen as (axis 0, axis 1, the rest).
inline ChannelLayout ChannelsOf(const Blob<float>& blob) {
  return {blob.shape(0), blob.shape(1), blob.count(2)};
}

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_BLOBS_HPP_
