// What the simulated cuDNN calls share. Each reads its inputs into doubles with
// the channels last, computes there, and rounds the result to its type.

#ifndef SIMULATED_GPU_CUDNN_ARRAYS_HPP_
#define SIMULATED_GPU_CUDNN_ARRAYS_HPP_

#include <cudnn.h>

#include <array>

#include "card.hpp"

namespace simulated::cudnn {

using Values = std::vector<double>;

/// A tensor's or a filter's descriptor.
struct Layout {
  size_t count() const { return size_t(n) * c * h * w; }
  size_t value_size() const {
    return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
  }
  /// The place in Values.
  size_t At(int image, int channel, int row, int column) const {
    return ((size_t(image) * h + row) * w + column) * c + channel;
  }
  /// Calls visit(image, channel, row, column), in the order of Values.
  template <typename Visit>
  void ForEach(const Visit& visit) const {
    for (int image = 0; image < n; ++image)
      for (int row = 0; row < h; ++row)
        for (int column = 0; column < w; ++column)
          for (int channel = 0; channel < c; ++channel)
            visit(image, channel, row, column);
  }

  cudnnDataType_t type;
  int n = 0, c = 0, h = 0, w = 0;
  std::array<size_t, 4> strides;
  bool channels_last = false;
};

struct Described : Handle, Layout {
  using Handle::Handle;
};

struct Given {
  const Described* descriptor;
  const void* values;
};

using Compute = std::function<Values(const std::vector<Values>& inputs)>;

/// Queues result = alpha compute(inputs) + beta result. The workspace is left
/// full of NaN. The caller holds the mutex.
cudnnStatus_t Queue(cudnnHandle_t handle, const void* alpha,
                    const std::vector<Given>& inputs, const void* beta,
                    Given result, Compute compute, Operand workspace = {});

}  // namespace simulated::cudnn

struct cudnnContext : simulated::Context {
  cudnnContext() : Context("cuDNN handle") {}
};

struct cudnnTensorStruct : Described {
  cudnnTensorStruct() : Described("tensor descriptor") {}
};

struct cudnnFilterStruct : Described {
  cudnnFilterStruct() : Described("filter descriptor") {}
};

/// Defines cudnnCreateNameDescriptor and cudnnDestroyNameDescriptor.
#define DESCRIPTOR_LIFE(Name)                                                  \
  cudnnStatus_t cudnnCreate##Name##Descriptor(cudnn##Name##Descriptor_t* it) { \
    return Create<cudnnStatus_t>(it);                                          \
  }                                                                            \
  cudnnStatus_t cudnnDestroy##Name##Descriptor(cudnn##Name##Descriptor_t it) { \
    return Destroy<cudnnStatus_t>(it);                                         \
  }

#endif  // SIMULATED_GPU_CUDNN_ARRAYS_HPP_
