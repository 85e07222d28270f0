// Convolution by cuDNN, with its own groups and dilation. With the channels
// last, its tensor cores need no transposed copies of the images, but they want
// the filters in that order too.

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "caffe/common.hpp"
#include "caffe/engine/gpu/cudnn_algorithms.hpp"
#include "caffe/engine/gpu/gpu_queue.hpp"

namespace caffe::engine {
namespace {

template <typename Object>
std::shared_ptr<Object> Own(cudnnStatus_t (*create)(Object**),
                            cudnnStatus_t (*destroy)(Object*)) {
  Object* object = nullptr;
  CUDNN_CHECK(create(&object));
  return {object, destroy};
}

/// This thread's handle for the current card, set to that stream.
cudnnHandle_t Handle(cudaStream_t stream) {
  // Never destroyed: when a process ends, CUDA may have shut down already.
  thread_local std::map<int, cudnnHandle_t> handles;
  int card = 0;
  CUDA_CHECK(cudaGetDevice(&card));
  cudnnHandle_t& handle = handles[card];
  if (!handle) CUDNN_CHECK(cudnnCreate(&handle));
  CUDNN_CHECK(cudnnSetStream(handle, stream));
  return handle;
}

/// Work that is held back keeps a copy, and so may outlive its convolver.
struct Descriptors {
  explicit Descriptors(const ConvShape& s)
      : x(Own(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)),
        y(Own(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)),
        w(Own(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor)),
        convolution(Own(cudnnCreateConvolutionDescriptor,
                        cudnnDestroyConvolutionDescriptor)) {
    const auto layout = CUDNN_TENSOR_NHWC;
    const bool floats = s.type == Type::kFloat;
    const auto type = floats ? CUDNN_DATA_FLOAT : CUDNN_DATA_BFLOAT16;
    CUDNN_CHECK(cudnnSetTensor4dDescriptor(x.get(), layout, type, s.images,
                                           s.in_channels, s.in[0], s.in[1]));
    CUDNN_CHECK(cudnnSetTensor4dDescriptor(y.get(), layout, type, s.images,
                                           s.out_channels, s.out[0], s.out[1]));
    CUDNN_CHECK(cudnnSetFilter4dDescriptor(
        w.get(), type, layout, s.out_channels, s.in_channels / s.groups,
        s.kernel[0], s.kernel[1]));
    CUDNN_CHECK(cudnnSetConvolution2dDescriptor(
        convolution.get(), s.pad[0], s.pad[1], s.stride[0], s.stride[1],
        s.dilation[0], s.dilation[1], CUDNN_CROSS_CORRELATION,
        CUDNN_DATA_FLOAT));
    CUDNN_CHECK(cudnnSetConvolutionGroupCount(convolution.get(), s.groups));
    if (floats) return;
    CUDNN_CHECK(
        cudnnSetConvolutionMathType(convolution.get(), CUDNN_TENSOR_OP_MATH));
  }

  std::shared_ptr<cudnnTensorStruct> x, y;
  std::shared_ptr<cudnnFilterStruct> w;
  std::shared_ptr<cudnnConvolutionStruct> convolution;
};

std::atomic<int64_t> convolvers_made;

class CudnnConvolver : public Convolver {
 public:
  CudnnConvolver(const ConvShape& s, Device& device, GpuQueue& queue)
      : s_(s),
        device_(device),
        queue_(queue),
        d_(s),
        taps_(s.kernel[0] * s.kernel[1]),
        converts_(s.type != Type::kFloat || taps_ > 1) {}

  void Forward(const void* x, const float* w, const float* bias,
               void* y) override {
    if (!forward_) forward_ = ChooseForward(Problem());
    const Memory filters = Filters(w);
    Push(cudnnConvolutionForward, *forward_, d_.x, x, d_.w, filters.get(), 0,
         d_.y, y);
    if (!bias) return;
    ChannelMap add;
    add.bias = bias;
    const int pixels = s_.out[0] * s_.out[1];
    device_.Map({s_.images * pixels, s_.out_channels, s_.type}, add, y, nullptr,
                y);
  }

  void Backward(const void* x, const float* w, const void* dy, void* dx,
                bool adds, float* dw) override {
    if (dw) {
      if (!filter_) filter_ = ChooseFilter(Problem());
      const Memory own = converts_ ? Room() : Memory(Memory(), dw);
      Push(cudnnConvolutionBackwardFilter, *filter_, d_.x, x, d_.y, dy,
           !converts_, d_.w, own.get());
      if (converts_) {
        device_.Transpose({s_.out_channels, taps_, s_.in_channels / s_.groups,
                           s_.type, Type::kFloat, 1},
                          own.get(), dw);
      }
    }
    if (dx) {
      if (!data_) data_ = ChooseData(Problem());
      const Memory filters = Filters(w);
      Push(cudnnConvolutionBackwardData, *data_, d_.w, filters.get(), d_.y, dy,
           adds, d_.x, dx);
    }
  }

 private:
  Memory Room() const {
    return device_.pool.Borrow(s_.weights() * SizeOf(s_.type));
  }

  Memory Filters(const float* w) const {
    if (!converts_) return {Memory(), const_cast<float*>(w)};
    Memory own = Room();
    device_.Transpose({s_.out_channels, s_.in_channels / s_.groups, taps_,
                       Type::kFloat, s_.type},
                      w, own.get());
    return own;
  }

  /// c = pass(a, b) + beta c. cuDNN's three passes take the same arguments.
  template <typename Pass, typename Choice, typename A, typename B, typename C>
  void Push(Pass pass, Choice choice, const A& a_is, const void* a,
            const B& b_is, const void* b, float beta, const C& c_is,
            void* c) const {
    // Free again at once, since later work runs after this.
    void* workspace = device_.pool.Borrow(choice.workspace).get();
    queue_.Push(
        [=, convolution = d_.convolution](cudaStream_t stream) {
          const float alpha = 1;
          CUDNN_CHECK(pass(Handle(stream), &alpha, a_is.get(), a, b_is.get(), b,
                           convolution.get(), choice.algorithm, workspace,
                           choice.workspace, &beta, c_is.get(), c));
        },
        pass, serial_, a, b, beta, c, workspace);
  }

  CudnnProblem Problem() const {
    // In Caffe's layout, tensor cores want transposed copies of all three
    // arrays.
    const size_t arrays =
        sizeof(float) *
        (s_.weights() + s_.images * (s_.in_image() + s_.out_image()));
    return {Handle(nullptr), d_.x.get(),
            d_.w.get(),      d_.convolution.get(),
            d_.y.get(),      std::max<size_t>(256 << 20, 2 * arrays)};
  }

  ConvShape s_;
  Device& device_;
  GpuQueue& queue_;
  Descriptors d_;
  int taps_;
  bool converts_;
  int64_t serial_ = ++convolvers_made;
  std::optional<CudnnChoice<cudnnConvolutionFwdAlgo_t>> forward_;
  std::optional<CudnnChoice<cudnnConvolutionBwdDataAlgo_t>> data_;
  std::optional<CudnnChoice<cudnnConvolutionBwdFilterAlgo_t>> filter_;
};

}  // namespace

std::unique_ptr<Convolver> MakeCudnnConvolver(const ConvShape& shape,
                                              Device& device, GpuQueue& queue) {
  return std::make_unique<CudnnConvolver>(shape, device, queue);
}

}  // namespace caffe::engine
