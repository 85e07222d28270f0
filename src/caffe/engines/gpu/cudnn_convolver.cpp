// Convolution by cuDNN, with its own groups and dilation, on the default
// stream. All the layers of a thread share one handle and one workspace.

#include <algorithm>
#include <map>
#include <memory>
#include <optional>

#include "caffe/common.hpp"
#include "caffe/engines/cudnn_algorithms.hpp"
#include "caffe/engines/device.hpp"
#include "caffe/syncedmem.hpp"

namespace caffe::engines {
namespace {

template <typename Object>
using Owned = std::unique_ptr<Object, cudnnStatus_t (*)(Object*)>;

template <typename Object>
Owned<Object> Own(cudnnStatus_t (*create)(Object**),
                  cudnnStatus_t (*destroy)(Object*)) {
  Object* object = nullptr;
  CUDNN_CHECK(create(&object));
  return {object, destroy};
}

int CurrentCard() {
  int card = 0;
  CUDA_CHECK(cudaGetDevice(&card));
  return card;
}

cudnnHandle_t Handle() {
  // Never destroyed: when a process ends, CUDA may have shut down already.
  thread_local std::map<int, cudnnHandle_t> handles;
  cudnnHandle_t& handle = handles[CurrentCard()];
  if (!handle) CUDNN_CHECK(cudnnCreate(&handle));
  return handle;
}

Owned<cudnnTensorStruct> Tensor(int images, int channels,
                                ConvShape::Pair size) {
  auto tensor = Own(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  CUDNN_CHECK(cudnnSetTensor4dDescriptor(tensor.get(), CUDNN_TENSOR_NCHW,
                                         CUDNN_DATA_FLOAT, images, channels,
                                         size[0], size[1]));
  return tensor;
}

constexpr float kOne = 1, kZero = 0;

class CudnnConvolver : public Convolver {
 public:
  explicit CudnnConvolver(const ConvShape& s)
      : shape_(s),
        x_(Tensor(s.images, s.in_channels, s.in)),
        y_(Tensor(s.images, s.out_channels, s.out)),
        w_(Own(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor)),
        convolution_(Own(cudnnCreateConvolutionDescriptor,
                         cudnnDestroyConvolutionDescriptor)) {
    CUDNN_CHECK(cudnnSetFilter4dDescriptor(
        w_.get(), CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, s.out_channels,
        s.in_channels / s.groups, s.kernel[0], s.kernel[1]));
    CUDNN_CHECK(cudnnSetConvolution2dDescriptor(
        convolution_.get(), s.pad[0], s.pad[1], s.stride[0], s.stride[1],
        s.dilation[0], s.dilation[1], CUDNN_CROSS_CORRELATION,
        CUDNN_DATA_FLOAT));
    CUDNN_CHECK(cudnnSetConvolutionGroupCount(convolution_.get(), s.groups));
  }

  void Forward(const float* x, const float* w, const float* bias,
               float* y) override {
    if (!forward_) forward_ = ChooseForward(Problem());
    CUDNN_CHECK(cudnnConvolutionForward(
        Handle(), &kOne, x_.get(), x, w_.get(), w, convolution_.get(),
        forward_->algorithm, GpuScratch(forward_->workspace),
        forward_->workspace, &kZero, y_.get(), y));
    if (!bias) return;
    ChannelMap add;
    add.bias = bias;
    const ConvShape& s = shape_;
    GpuDevice().Map({s.images, s.out_channels, s.out[0] * s.out[1]}, add, y,
                    nullptr, y);
  }

  void Backward(const float* x, const float* w, const float* dy, float* dx,
                float* dw) override {
    if (dw) {
      if (!filter_) filter_ = ChooseFilter(Problem());
      CUDNN_CHECK(cudnnConvolutionBackwardFilter(
          Handle(), &kOne, x_.get(), x, y_.get(), dy, convolution_.get(),
          filter_->algorithm, GpuScratch(filter_->workspace),
          filter_->workspace, &kOne, w_.get(), dw));
    }
    if (dx) {
      if (!data_) data_ = ChooseData(Problem());
      CUDNN_CHECK(cudnnConvolutionBackwardData(
          Handle(), &kOne, w_.get(), w, y_.get(), dy, convolution_.get(),
          data_->algorithm, GpuScratch(data_->workspace), data_->workspace,
          &kZero, x_.get(), dx));
    }
  }

 private:
  CudnnProblem Problem() const {
    // Tensor cores want transposed copies of all three arrays.
    const size_t arrays =
        sizeof(float) *
        (shape_.weights() +
         shape_.images * (shape_.in_image() + shape_.out_image()));
    return {Handle(), x_.get(),
            w_.get(), convolution_.get(),
            y_.get(), std::max<size_t>(256 << 20, 2 * arrays)};
  }

  ConvShape shape_;
  Owned<cudnnTensorStruct> x_, y_;
  Owned<cudnnFilterStruct> w_;
  Owned<cudnnConvolutionStruct> convolution_;
  std::optional<CudnnChoice<cudnnConvolutionFwdAlgo_t>> forward_;
  std::optional<CudnnChoice<cudnnConvolutionBwdDataAlgo_t>> data_;
  std::optional<CudnnChoice<cudnnConvolutionBwdFilterAlgo_t>> filter_;
};

}  // namespace

void* GpuScratch(size_t size) {
  if (size == 0) return nullptr;
  thread_local std::map<int, std::unique_ptr<SyncedMemory>> buffers;
  std::unique_ptr<SyncedMemory>& buffer = buffers[CurrentCard()];
  // Freeing the old buffer waits for the kernels that use it.
  if (!buffer || buffer->size() < size) {
    buffer = std::make_unique<SyncedMemory>(size);
  }
  return buffer->mutable_gpu_data();
}

std::unique_ptr<Convolver> MakeCudnnConvolver(const ConvShape& shape) {
  return std::make_unique<CudnnConvolver>(shape);
}

}  // namespace caffe::engines
