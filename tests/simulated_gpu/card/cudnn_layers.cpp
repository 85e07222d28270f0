// The cuDNN calls that only Caffe's own layers make.

#include <algorithm>

#include "cudnn_arrays.hpp"

namespace simulated::cudnn {

struct Window {
  cudnnPoolingMode_t mode;
  int size[2], pad[2], stride[2];
};

struct Response {
  int size;
  double alpha, beta, k;
};

}  // namespace simulated::cudnn

struct cudnnActivationStruct : simulated::Handle {
  cudnnActivationStruct() : Handle("activation descriptor") {}
  cudnnActivationMode_t mode;
};

struct cudnnPoolingStruct : simulated::Handle, Window {
  cudnnPoolingStruct() : Handle("pooling descriptor") {}
};

struct cudnnLRNStruct : simulated::Handle, Response {
  cudnnLRNStruct() : Handle("LRN descriptor") {}
};

namespace simulated::cudnn {
namespace {

using Inputs = const std::vector<Values>&;

/// An array of `count` values, each of which is value(inputs, its place).
template <typename Value>
Compute EachValue(size_t count, Value value) {
  return [=](Inputs in) {
    Values out(count);
    for (size_t i = 0; i < count; ++i) out[i] = value(in, i);
    return out;
  };
}

/// Calls visit(place in y, place in x, weight) for each term of a pooling.
template <typename Visit>
void ForEachPooled(const Window& window, const Layout& in, const Layout& out,
                   const Values& x, const Visit& visit) {
  out.ForEach([&](int n, int c, int i, int j) {
    const int top = i * window.stride[0] - window.pad[0];
    const int left = j * window.stride[1] - window.pad[1];
    std::optional<size_t> best;
    for (int h = std::max(top, 0); h < std::min(top + window.size[0], in.h);
         ++h) {
      for (int w = std::max(left, 0); w < std::min(left + window.size[1], in.w);
           ++w) {
        const size_t at = in.At(n, c, h, w);
        if (window.mode != CUDNN_POOLING_MAX) {
          visit(out.At(n, c, i, j), at,
                1.0 / (window.size[0] * window.size[1]));
        } else if (!best || x[at] > x[*best] || isnan(x[at])) {
          best = at;
        }
      }
    }
    if (best) visit(out.At(n, c, i, j), *best, 1.0);
  });
}

/// Local response normalization, y = x (k + alpha mean(x^2))^-beta, over
/// neighbouring channels or neighbouring pixels. With a second input, dy, it
/// gives dx.
Compute Normalization(Response r, Layout a, bool across_channels) {
  return [=](Inputs in) {
    const auto for_each_pair = [&](const auto& visit) {
      a.ForEach([&](int n, int c, int h, int w) {
        const int half = (r.size - 1) / 2,
                  channels = across_channels ? half : 0;
        const int pixels = half - channels;
        for (int k = std::max(c - channels, 0);
             k <= std::min(c + channels, a.c - 1); ++k)
          for (int i = std::max(h - pixels, 0);
               i <= std::min(h + pixels, a.h - 1); ++i)
            for (int j = std::max(w - pixels, 0);
                 j <= std::min(w + pixels, a.w - 1); ++j)
              visit(a.At(n, c, h, w), a.At(n, k, i, j));
      });
    };
    const double share = r.alpha / (across_channels ? r.size : r.size * r.size);
    const Values &x = in[0], &scaled = in.back();
    Values scale(x.size(), r.k), out(x.size());
    for_each_pair([&](size_t i, size_t j) { scale[i] += share * x[j] * x[j]; });
    for (size_t i = 0; i < x.size(); ++i)
      out[i] = scaled[i] * pow(scale[i], -r.beta);
    if (in.size() == 1) return out;
    Values dx = out;
    for_each_pair([&](size_t i, size_t j) {
      dx[j] -= 2 * r.beta * share * x[j] * x[i] * out[i] / scale[i];
    });
    return dx;
  };
}

}  // namespace

DESCRIPTOR_LIFE(Activation)
DESCRIPTOR_LIFE(Pooling)
DESCRIPTOR_LIFE(LRN)

cudnnStatus_t cudnnAddTensor(cudnnHandle_t handle, const void* alpha,
                             Tensor bias_is, const void* bias, const void* beta,
                             Tensor y_is, void* y) {
  const std::lock_guard lock(mutex);
  const size_t channels = Alive(y_is).c;
  if (Alive(bias_is).count() != channels) return CUDNN_STATUS_NOT_SUPPORTED;
  return Queue(handle, alpha, {{bias_is, bias}}, beta, {y_is, y},
               EachValue(y_is->count(), [=](Inputs in, size_t i) {
                 return in[0][i % channels];
               }));
}

cudnnStatus_t cudnnConvolutionBackwardBias(cudnnHandle_t handle,
                                           const void* alpha, Tensor y_is,
                                           const void* dy, const void* beta,
                                           Tensor bias_is, void* db) {
  const std::lock_guard lock(mutex);
  const size_t channels = Alive(y_is).c;
  if (Alive(bias_is).count() != channels) return CUDNN_STATUS_BAD_PARAM;
  return Queue(handle, alpha, {{y_is, dy}}, beta, {bias_is, db},
               [=](Inputs in) {
                 Values sums(channels);
                 for (size_t i = 0; i < in[0].size(); ++i)
                   sums[i % channels] += in[0][i];
                 return sums;
               });
}

cudnnStatus_t cudnnSetActivationDescriptor(
    cudnnActivationDescriptor_t activation, cudnnActivationMode_t mode,
    cudnnNanPropagation_t, double) {
  const std::lock_guard lock(mutex);
  Alive(activation).mode = mode;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnActivationForward(cudnnHandle_t handle,
                                     cudnnActivationDescriptor_t activation,
                                     const void* alpha, Tensor x_is,
                                     const void* x, const void* beta,
                                     Tensor y_is, void* y) {
  const std::lock_guard lock(mutex);
  const auto value = [mode = Alive(activation).mode](Inputs in, size_t i) {
    const double x = in[0][i];
    return mode == CUDNN_ACTIVATION_SIGMOID ? 1 / (1 + exp(-x))
           : mode == CUDNN_ACTIVATION_TANH  ? tanh(x)
                                            : std::max(x, 0.0);
  };
  return Queue(handle, alpha, {{x_is, x}}, beta, {y_is, y},
               EachValue(Alive(y_is).count(), value));
}

cudnnStatus_t cudnnActivationBackward(
    cudnnHandle_t handle, cudnnActivationDescriptor_t activation,
    const void* alpha, Tensor y_is, const void* y, Tensor dy_is, const void* dy,
    Tensor x_is, const void* x, const void* beta, Tensor dx_is, void* dx) {
  const std::lock_guard lock(mutex);
  const auto value = [mode = Alive(activation).mode](Inputs in, size_t i) {
    const double y = in[0][i];
    return in[1][i] * (mode == CUDNN_ACTIVATION_SIGMOID ? y * (1 - y)
                       : mode == CUDNN_ACTIVATION_TANH  ? 1 - y * y
                                                        : in[2][i] > 0);
  };
  return Queue(handle, alpha, {{y_is, y}, {dy_is, dy}, {x_is, x}}, beta,
               {dx_is, dx}, EachValue(Alive(dx_is).count(), value));
}

cudnnStatus_t cudnnSetPooling2dDescriptor(cudnnPoolingDescriptor_t pooling,
                                          cudnnPoolingMode_t mode,
                                          cudnnNanPropagation_t, int h, int w,
                                          int pad_h, int pad_w, int stride_h,
                                          int stride_w) {
  const std::lock_guard lock(mutex);
  static_cast<Window&>(Alive(pooling)) = {
      mode, {h, w}, {pad_h, pad_w}, {stride_h, stride_w}};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle,
                                  cudnnPoolingDescriptor_t pooling,
                                  const void* alpha, Tensor x_is, const void* x,
                                  const void* beta, Tensor y_is, void* y) {
  const std::lock_guard lock(mutex);
  const Window window = Alive(pooling);
  const Layout from = Alive(x_is), to = Alive(y_is);
  return Queue(handle, alpha, {{x_is, x}}, beta, {y_is, y}, [=](Inputs in) {
    Values y(to.count());
    ForEachPooled(
        window, from, to, in[0],
        [&](size_t i, size_t j, double weight) { y[i] += weight * in[0][j]; });
    return y;
  });
}

cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle,
                                   cudnnPoolingDescriptor_t pooling,
                                   const void* alpha, Tensor y_is,
                                   const void* y, Tensor dy_is, const void* dy,
                                   Tensor x_is, const void* x, const void* beta,
                                   Tensor dx_is, void* dx) {
  const std::lock_guard lock(mutex);
  const Window window = Alive(pooling);
  const Layout from = Alive(x_is), to = Alive(y_is);
  return Queue(handle, alpha, {{x_is, x}, {dy_is, dy}, {y_is, y}}, beta,
               {dx_is, dx}, [=](Inputs in) {
                 Values dx(from.count());
                 ForEachPooled(window, from, to, in[0],
                               [&](size_t i, size_t j, double weight) {
                                 dx[j] += weight * in[1][i];
                               });
                 return dx;
               });
}

cudnnStatus_t cudnnSoftmaxForward(cudnnHandle_t handle, cudnnSoftmaxAlgorithm_t,
                                  cudnnSoftmaxMode_t, const void* alpha,
                                  Tensor x_is, const void* x, const void* beta,
                                  Tensor y_is, void* y) {
  const std::lock_guard lock(mutex);
  const int channels = Alive(x_is).c;
  return Queue(handle, alpha, {{x_is, x}}, beta, {y_is, y}, [=](Inputs in) {
    Values y = in[0];
    for (double* row = y.data(); row < y.data() + y.size(); row += channels) {
      const double largest = *std::max_element(row, row + channels);
      double sum = 0;
      for (int c = 0; c < channels; ++c) sum += row[c] = exp(row[c] - largest);
      for (int c = 0; c < channels; ++c) row[c] /= sum;
    }
    return y;
  });
}

cudnnStatus_t cudnnSoftmaxBackward(cudnnHandle_t handle,
                                   cudnnSoftmaxAlgorithm_t, cudnnSoftmaxMode_t,
                                   const void* alpha, Tensor y_is,
                                   const void* y, Tensor dy_is, const void* dy,
                                   const void* beta, Tensor dx_is, void* dx) {
  const std::lock_guard lock(mutex);
  const size_t channels = Alive(y_is).c;
  return Queue(handle, alpha, {{y_is, y}, {dy_is, dy}}, beta, {dx_is, dx},
               [=](Inputs in) {
                 const Values &y = in[0], &dy = in[1];
                 Values dots(y.size() / channels), dx(y.size());
                 for (size_t i = 0; i < y.size(); ++i)
                   dots[i / channels] += y[i] * dy[i];
                 for (size_t i = 0; i < y.size(); ++i)
                   dx[i] = y[i] * (dy[i] - dots[i / channels]);
                 return dx;
               });
}

cudnnStatus_t cudnnSetLRNDescriptor(cudnnLRNDescriptor_t lrn, unsigned n,
                                    double alpha, double beta, double k) {
  const std::lock_guard lock(mutex);
  if (n < 1 || n > CUDNN_LRN_MAX_N || k < 1e-5 || beta < 0.01)
    return CUDNN_STATUS_BAD_PARAM;
  static_cast<Response&>(Alive(lrn)) = {int(n), alpha, beta, k};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnLRNCrossChannelForward(cudnnHandle_t handle,
                                          cudnnLRNDescriptor_t lrn,
                                          cudnnLRNMode_t, const void* alpha,
                                          Tensor x_is, const void* x,
                                          const void* beta, Tensor y_is,
                                          void* y) {
  const std::lock_guard lock(mutex);
  return Queue(handle, alpha, {{x_is, x}}, beta, {y_is, y},
               Normalization(Alive(lrn), Alive(x_is), true));
}

cudnnStatus_t cudnnLRNCrossChannelBackward(
    cudnnHandle_t handle, cudnnLRNDescriptor_t lrn, cudnnLRNMode_t,
    const void* alpha, Tensor y_is, const void* y, Tensor dy_is, const void* dy,
    Tensor x_is, const void* x, const void* beta, Tensor dx_is, void* dx) {
  const std::lock_guard lock(mutex);
  return Queue(handle, alpha, {{x_is, x}, {y_is, y}, {dy_is, dy}}, beta,
               {dx_is, dx}, Normalization(Alive(lrn), Alive(x_is), true));
}

cudnnStatus_t cudnnDivisiveNormalizationForward(
    cudnnHandle_t handle, cudnnLRNDescriptor_t lrn, cudnnDivNormMode_t,
    const void* alpha, Tensor x_is, const void* x, const void* means, void*,
    void*, const void* beta, Tensor y_is, void* y) {
  const std::lock_guard lock(mutex);
  if (means) Fault("divisive normalization with means is not simulated");
  return Queue(handle, alpha, {{x_is, x}}, beta, {y_is, y},
               Normalization(Alive(lrn), Alive(x_is), false));
}

cudnnStatus_t cudnnDivisiveNormalizationBackward(
    cudnnHandle_t handle, cudnnLRNDescriptor_t lrn, cudnnDivNormMode_t,
    const void* alpha, Tensor x_is, const void* x, const void* means,
    const void* dy, void*, void*, const void* beta, Tensor dx_is, void* dx,
    void*) {
  const std::lock_guard lock(mutex);
  if (means) Fault("divisive normalization with means is not simulated");
  return Queue(handle, alpha, {{x_is, x}, {x_is, dy}}, beta, {dx_is, dx},
               Normalization(Alive(lrn), Alive(x_is), false));
}

}  // namespace simulated::cudnn
