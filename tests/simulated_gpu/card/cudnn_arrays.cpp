#include "cudnn_arrays.hpp"

#include <algorithm>

namespace simulated::cudnn {
namespace {

double Load(cudnnDataType_t type, const void* values, size_t i) {
  if (type == CUDNN_DATA_DOUBLE) return static_cast<const double*>(values)[i];
  if (type == CUDNN_DATA_FLOAT) return static_cast<const float*>(values)[i];
  return Bits<float>(uint32_t{static_cast<const uint16_t*>(values)[i]} << 16);
}

void Store(cudnnDataType_t type, void* values, size_t i, double value) {
  if (type == CUDNN_DATA_DOUBLE) {
    static_cast<double*>(values)[i] = value;
  } else if (type == CUDNN_DATA_FLOAT) {
    static_cast<float*>(values)[i] = value;
  } else {
    const auto bits = Bits<uint32_t>(float(value));
    static_cast<uint16_t*>(values)[i] =
        isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

size_t Offset(const Layout& array, int n, int c, int h, int w) {
  const auto& strides = array.strides;
  return n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3];
}

/// cuDNN's tensor-core kernels, which NHWC is for, want 16 bytes.
Operand OperandOf(const Layout& a, const void* values) {
  const size_t span = Offset(a, a.n - 1, a.c - 1, a.h - 1, a.w - 1) + 1;
  return {values, span * a.value_size(), a.channels_last ? 16 : a.value_size()};
}

cudnnStatus_t Describe(Described* descriptor, Layout layout) {
  const std::lock_guard lock(mutex);
  if (std::min({layout.n, layout.c, layout.h, layout.w}) < 1)
    return CUDNN_STATUS_BAD_PARAM;
  if (layout.count() >> 31) return CUDNN_STATUS_NOT_SUPPORTED;
  static_cast<Layout&>(Alive(descriptor)) = layout;
  return CUDNN_STATUS_SUCCESS;
}

Layout Packed(cudnnDataType_t type, cudnnTensorFormat_t format, int n, int c,
              int h, int w) {
  const size_t channels = c, width = w, image = channels * h * w;
  if (format == CUDNN_TENSOR_NCHW) {
    return {type, n, c, h, w, {image, h * width, width, 1}};
  }
  return {type, n, c, h, w, {image, 1, w * channels, channels}, true};
}

}  // namespace

cudnnStatus_t Queue(cudnnHandle_t handle, const void* alpha_at,
                    const std::vector<Given>& inputs, const void* beta_at,
                    Given result, Compute compute, Operand workspace) {
  Task task{"cuDNN"};
  std::vector<Layout> layouts;
  const auto add = [&](const Given& given) {
    const Layout& layout = layouts.emplace_back(Alive(given.descriptor));
    if (!layout.n) Fault("cuDNN was given a descriptor that was never set");
    task.operands.push_back(OperandOf(layout, given.values));
  };
  std::for_each(inputs.begin(), inputs.end(), add);
  add(result);
  task.operands.push_back(workspace.size ? workspace : Operand{});
  const auto scalars = layouts[0].type == CUDNN_DATA_DOUBLE ? CUDNN_DATA_DOUBLE
                                                            : CUDNN_DATA_FLOAT;
  const double alpha = Load(scalars, alpha_at, 0),
               beta = Load(scalars, beta_at, 0);
  task.run = [=](void* const* at) {
    const size_t last = layouts.size() - 1;
    if (workspace.size) std::memset(at[last + 1], 0xff, workspace.size);
    std::vector<Values> values(last);
    for (size_t k = 0; k < last; ++k) {
      const Layout& in = layouts[k];
      values[k].resize(in.count());
      double* next = values[k].data();
      in.ForEach([&](auto... place) {
        *next++ = Load(in.type, at[k], Offset(in, place...));
      });
    }
    const Values computed = compute(values);
    const double* next = computed.data();
    const Layout& out = layouts[last];
    out.ForEach([&](auto... place) {
      const size_t i = Offset(out, place...);
      const double old = beta ? beta * Load(out.type, at[last], i) : 0;
      Store(out.type, at[last], i, alpha * *next++ + old);
    });
  };
  Submit(Alive(handle).Use(), std::move(task));
  return CUDNN_STATUS_SUCCESS;
}

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_SUCCESS     ? "CUDNN_STATUS_SUCCESS"
         : status == CUDNN_STATUS_BAD_PARAM ? "CUDNN_STATUS_BAD_PARAM"
                                            : "CUDNN_STATUS_NOT_SUPPORTED";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return Create<cudnnStatus_t>(handle);
}
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return Destroy<cudnnStatus_t>(handle);
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  Alive(handle).stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

DESCRIPTOR_LIFE(Tensor)
DESCRIPTOR_LIFE(Filter)

cudnnStatus_t cudnnSetTensor4dDescriptor(Tensor tensor,
                                         cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c,
                                         int h, int w) {
  return Describe(tensor, Packed(type, format, n, c, h, w));
}

cudnnStatus_t cudnnSetTensor4dDescriptorEx(Tensor tensor, cudnnDataType_t type,
                                           int n, int c, int h, int w,
                                           int n_stride, int c_stride,
                                           int h_stride, int w_stride) {
  return Describe(tensor, {type,
                           n,
                           c,
                           h,
                           w,
                           {size_t(n_stride), size_t(c_stride),
                            size_t(h_stride), size_t(w_stride)}});
}

cudnnStatus_t cudnnSetFilter4dDescriptor(Filter filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k,
                                         int c, int h, int w) {
  return Describe(filter, Packed(type, format, k, c, h, w));
}

}  // namespace simulated::cudnn
