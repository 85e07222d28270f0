#ifndef CAFFE_UTIL_GPU_HPP_
#define CAFFE_UTIL_GPU_HPP_

namespace caffe {

/// Cards that this build can use: none in a CPU build or without a driver.
int GpuCount();

/// Throws, with the remedy, unless that card can be used.
void RequireGpu(int device_id);

}  // namespace caffe

#endif  // CAFFE_UTIL_GPU_HPP_
