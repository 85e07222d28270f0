// Convolution by cuDNN, with its own groups and dilation. With the channels
// last, its tensor cores need no transposed copies of the images, but they want
// the filters in that order too.

#include "caffe/engine/gpu/cudnn_convolver.hpp"

#include <algorithm>
#include <atomic>
#include <list>
#include <optional>

#include "caffe/common.hpp"
#include "caffe/engine/gpu/card.hpp"
#include "caffe/engine/gpu/cudnn_algorithms.hpp"

namespace caffe::engine {
namespace {

template <typename Object>
std::shared_ptr<Object> Own(cudnnStatus_t (*create)(Object**),
                            cudnnStatus_t (*destroy)(Object*)) {
  Object* object = nullptr;
  CUDNN_CHECK(create(&object));
  return {object, destroy};
}

std::atomic<int64_t> setups_made;

/// All that cuDNN needs for one shape. Work that is held back shares it, and so
/// may outlive its convolver.
struct Setup {
  Setup(const ConvShape& s, cudnnHandle_t handle)
      : shape(s),
        handle(handle),
        x(Own(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)),
        y(Own(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)),
        w(Own(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor)),
        convolution(Own(cudnnCreateConvolutionDescriptor,
                        cudnnDestroyConvolutionDescriptor)) {
    const auto layout = CUDNN_TENSOR_NHWC;
    const auto type =
        s.type == Type::kFloat ? CUDNN_DATA_FLOAT : CUDNN_DATA_BFLOAT16;
    if (cudnnSetTensor4dDescriptor(x.get(), layout, type, s.images,
                                   s.in_channels, s.in[0], s.in[1]) ||
        cudnnSetTensor4dDescriptor(y.get(), layout, type, s.images,
                                   s.out_channels, s.out[0], s.out[1]) ||
        cudnnSetFilter4dDescriptor(w.get(), type, layout, s.out_channels,
                                   s.in_channels / s.groups, s.kernel[0],
                                   s.kernel[1]) ||
        cudnnSetConvolution2dDescriptor(convolution.get(), s.pad[0], s.pad[1],
                                        s.stride[0], s.stride[1], s.dilation[0],
                                        s.dilation[1], CUDNN_CROSS_CORRELATION,
                                        CUDNN_DATA_FLOAT) ||
        cudnnSetConvolutionGroupCount(convolution.get(), s.groups)) {
      return;
    }
    // With channels that are no multiple of 8, tensor cores want padded copies.
    const size_t arrays =
        sizeof(float) *
        (s.weights() + s.images * (s.in_image() + s.out_image()));
    choices =
        ChooseAlgorithms({handle, x.get(), w.get(), convolution.get(), y.get(),
                          std::max<size_t>(256 << 20, 2 * arrays)},
                         false);
  }

  const ConvShape shape;
  const cudnnHandle_t handle;
  const std::shared_ptr<cudnnTensorStruct> x, y;
  const std::shared_ptr<cudnnFilterStruct> w;
  const std::shared_ptr<cudnnConvolutionStruct> convolution;
  const int64_t serial =
      ++setups_made;  // Stands for all this in a graph's key.
  std::optional<CudnnChoices> choices;
};

class CudnnConvolver : public Convolver {
 public:
  CudnnConvolver(std::shared_ptr<const Setup> setup, Device& device,
                 GpuQueue& queue)
      : setup_(std::move(setup)),
        s_(setup_->shape),
        device_(device),
        queue_(queue),
        taps_(s_.kernel[0] * s_.kernel[1]),
        converts_(s_.type != Type::kFloat ||
                  (taps_ > 1 && s_.in_channels > s_.groups)) {}

  void Forward(const void* x, const float* w, const float* bias,
               void* y) override {
    const Memory filters = Filters(w);
    Push(cudnnConvolutionForward, setup_->choices->forward, setup_->x, x,
         setup_->w, filters.get(), 0, setup_->y, y);
    if (!bias) return;
    ChannelMap add;
    add.bias = bias;
    const int pixels = s_.images * s_.out[0] * s_.out[1];
    device_.Map({pixels, s_.out_channels, s_.type}, add, y, nullptr, y);
  }

  void Backward(const void* x, const float* w, const void* dy, void* dx,
                bool adds, float* dw) override {
    if (dw) {
      const Memory own = converts_ ? Room() : Memory(Memory(), dw);
      Push(cudnnConvolutionBackwardFilter, setup_->choices->filter, setup_->x,
           x, setup_->y, dy, !converts_, setup_->w, own.get());
      if (converts_) {
        device_.Transpose({s_.out_channels, taps_, s_.in_channels / s_.groups,
                           s_.type, Type::kFloat, 1},
                          own.get(), dw);
      }
    }
    if (dx) {
      const Memory filters = Filters(w);
      Push(cudnnConvolutionBackwardData, setup_->choices->data, setup_->w,
           filters.get(), setup_->y, dy, adds, setup_->x, dx);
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
        [=, setup = setup_](cudaStream_t stream) {
          const float alpha = 1;
          const auto convolution = setup->convolution.get();
          CUDNN_CHECK(cudnnSetConvolutionMathType(convolution, choice.math));
          CUDNN_CHECK(cudnnSetStream(setup->handle, stream));
          CUDNN_CHECK(pass(setup->handle, &alpha, a_is.get(), a, b_is.get(), b,
                           convolution, choice.algorithm, workspace,
                           choice.workspace, &beta, c_is.get(), c));
        },
        pass, setup_->serial, a, b, beta, c, workspace);
  }

  const std::shared_ptr<const Setup> setup_;
  const ConvShape& s_;
  Device& device_;
  GpuQueue& queue_;
  const int taps_;
  const bool converts_;  // cuDNN cannot read the weights as they are.
};

class CudnnOfDevice : public Cudnn {
 public:
  CudnnOfDevice(Device& device, GpuQueue& queue)
      : device_(device), queue_(queue) {}

  bool CanConvolve(const ConvShape& shape) override {
    return SetupFor(shape)->choices.has_value();
  }

  std::unique_ptr<Convolver> MakeConvolver(const ConvShape& shape) override {
    CHECK(CanConvolve(shape));
    return std::make_unique<CudnnConvolver>(SetupFor(shape), device_, queue_);
  }

 private:
  /// A net repeats its shapes, and choosing algorithms takes milliseconds.
  std::shared_ptr<const Setup> SetupFor(const ConvShape& shape) {
    for (const auto& setup : setups_) {
      if (setup->shape.key() == shape.key()) return setup;
    }
    // Inputs of ever new sizes must not fill the memory.
    if (setups_.size() == 1024) setups_.pop_back();
    const auto& setup = setups_.emplace_front(new Setup(shape, Handle()));
    LOG_IF(WARNING, !setup->choices)
        << "cuDNN has no algorithm for a convolution of " << shape.in_channels
        << " to " << shape.out_channels << " channels, which runs on Caffe's "
        << "slower code.";
    return setup;
  }

  cudnnHandle_t Handle() {
    if (!handle_) {
      cudnnHandle_t made;
      CUDNN_CHECK(cudnnCreate(&made));
      handle_ = OwnOnCard(made, [](void* handle) {
        cudnnDestroy(static_cast<cudnnHandle_t>(handle));
      });
    }
    const auto handle = static_cast<cudnnHandle_t>(handle_.get());
    // Its last stream may have been a capture's, which is gone.
    CUDNN_CHECK(cudnnSetStream(handle, nullptr));
    return handle;
  }

  Device& device_;
  GpuQueue& queue_;
  std::shared_ptr<void> handle_;
  std::list<std::shared_ptr<const Setup>> setups_;
};

}  // namespace

std::unique_ptr<Cudnn> MakeCudnn(Device& device, GpuQueue& queue) {
  return std::make_unique<CudnnOfDevice>(device, queue);
}

}  // namespace caffe::engine
