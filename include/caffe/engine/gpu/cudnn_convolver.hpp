#ifndef CAFFE_ENGINE_GPU_CUDNN_CONVOLVER_HPP_
#define CAFFE_ENGINE_GPU_CUDNN_CONVOLVER_HPP_

#include <memory>

#include "caffe/engine/device.hpp"
#include "caffe/engine/gpu/gpu_queue.hpp"

namespace caffe::engine {

/// One device's cuDNN handle, and the algorithms that it has chosen.
class Cudnn {
 public:
  virtual ~Cudnn() = default;
  virtual bool CanConvolve(const ConvShape& shape) = 0;
  virtual std::unique_ptr<Convolver> MakeConvolver(const ConvShape& shape) = 0;
};

/// Its convolvers take their scratch from the device's pool.
std::unique_ptr<Cudnn> MakeCudnn(Device& device, GpuQueue& queue);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_GPU_CUDNN_CONVOLVER_HPP_
