// cuDNN's convolutions, as im2col and a matrix product.

#include <cblas.h>

#include <algorithm>

#include "cudnn_arrays.hpp"

namespace simulated::cudnn {

struct Geometry {
  int pad[2], stride[2], dilation[2];
  int groups = 1;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

}  // namespace simulated::cudnn

struct cudnnConvolutionStruct : simulated::Handle, Geometry {
  cudnnConvolutionStruct() : Handle("convolution descriptor") {}
};

namespace simulated::cudnn {
namespace {

enum Pass { kForward = 1, kData = 2, kFilter = 4 };

// Each pass has three algorithms. The middle one is the one to choose.
constexpr int kPlain = 0;  // Alone in needing no workspace.

constexpr int kUnrepeatable = 2;  // Ranked first, and a fault to run.

struct Problem {
  Problem(Pass pass, Tensor x, Filter w, Convolution convolution, Tensor y)
      : pass(pass),
        x(Alive(x)),
        w(Alive(w)),
        y(Alive(y)),
        g(Alive(convolution)) {}

  bool Consistent() const {
    const auto out = [&](int axis, int in, int kernel) {
      const int room =
          in + 2 * g.pad[axis] - (kernel - 1) * g.dilation[axis] - 1;
      return room < 0 ? 0 : room / g.stride[axis] + 1;
    };
    return x.n == y.n && x.c == w.c * g.groups && y.c == w.n &&
           w.n % g.groups == 0 && y.h == out(0, x.h, w.h) &&
           y.w == out(1, x.w, w.w) && x.type == w.type && x.type == y.type;
  }

  /// The math type that the ranking gives. Tensor cores take channels by
  /// eights.
  cudnnMathType_t BestMath() const {
    const bool tensor_cores =
        x.type != CUDNN_DATA_DOUBLE && w.c % 8 == 0 && w.n % 8 == 0;
    return tensor_cores ? CUDNN_TENSOR_OP_MATH : CUDNN_DEFAULT_MATH;
  }

  cudnnStatus_t Workspace(int algorithm, size_t* bytes) const {
    if (!Consistent()) return CUDNN_STATUS_BAD_PARAM;
    const bool bfloat = x.type == CUDNN_DATA_BFLOAT16;
    if (algorithm > kUnrepeatable || int(settings.refused_passes) & pass ||
        (bfloat && (settings.capability < 8 || g.math != BestMath()))) {
      return CUDNN_STATUS_NOT_SUPPORTED;
    }
    const bool needs = algorithm != kPlain && settings.workspace;
    *bytes = needs * (w.count() * w.value_size() / 256 + 1) * 256;
    return CUDNN_STATUS_SUCCESS;
  }

  /// Calls visit(place in the patches, place in x) for each run of channels.
  template <typename Visit>
  void ForEachTap(int image, int group, const Visit& visit) const {
    size_t at = 0;
    for (int i = 0; i < y.h; ++i)
      for (int j = 0; j < y.w; ++j)
        for (int r = 0; r < w.h; ++r)
          for (int s = 0; s < w.w; ++s, at += w.c) {
            const int row = i * g.stride[0] - g.pad[0] + r * g.dilation[0];
            const int column = j * g.stride[1] - g.pad[1] + s * g.dilation[1];
            if (row >= 0 && row < x.h && column >= 0 && column < x.w) {
              visit(at, x.At(image, group * w.c, row, column));
            }
          }
  }

  /// The inputs are in the order of the cuDNN call's.
  Values operator()(const std::vector<Values>& in) const {
    Values out((pass == kForward ? y : pass == kData ? x : w).count());
    const int pixels = y.h * y.w, taps = w.h * w.w * w.c,
              filters = w.n / g.groups;
    Values patches(size_t(pixels) * taps);
    for (int image = 0; image < x.n; ++image) {
      for (int group = 0; group < g.groups; ++group) {
        const size_t w_at = size_t(group) * filters * taps;
        const size_t y_at = y.At(image, group * filters, 0, 0);
        if (pass == kData) {
          cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, pixels, taps,
                      filters, 1, &in[1][y_at], y.c, &in[0][w_at], taps, 0,
                      patches.data(), taps);
          ForEachTap(image, group, [&](size_t patch, size_t at) {
            for (int c = 0; c < w.c; ++c) out[at + c] += patches[patch + c];
          });
          continue;
        }
        ForEachTap(image, group, [&](size_t patch, size_t at) {
          std::copy_n(&in[0][at], w.c, &patches[patch]);
        });
        if (pass == kForward) {
          cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, pixels, filters,
                      taps, 1, patches.data(), taps, &in[1][w_at], taps, 0,
                      &out[y_at], y.c);
        } else {
          cblas_dgemm(CblasRowMajor, CblasTrans, CblasNoTrans, filters, taps,
                      pixels, 1, &in[1][y_at], y.c, patches.data(), taps, 1,
                      &out[w_at], taps);
        }
      }
    }
    return out;
  }

  Pass pass;
  Layout x, w, y;
  Geometry g;
};

template <typename Algorithm>
cudnnStatus_t Rank(cudnnHandle_t handle, Problem problem, int most, int* count,
                   Ranked<Algorithm>* ranking) {
  Alive(handle).Use();
  if (!problem.Consistent()) return CUDNN_STATUS_BAD_PARAM;
  problem.g.math = problem.BestMath();
  *count = 0;
  for (int algorithm = kUnrepeatable; algorithm >= 0 && *count < most;
       --algorithm) {
    size_t bytes;
    ranking[(*count)++] = {
        Algorithm(algorithm), problem.Workspace(algorithm, &bytes),
        cudnnDeterminism_t(algorithm != kUnrepeatable), problem.g.math};
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t Convolve(cudnnHandle_t handle, const Problem& problem,
                       int algorithm, void* workspace, size_t size,
                       const void* alpha, Given a, Given b, const void* beta,
                       Given result) {
  size_t needed;
  if (const auto status = problem.Workspace(algorithm, &needed)) return status;
  if (size < needed) return CUDNN_STATUS_BAD_PARAM;
  if (algorithm == kUnrepeatable)
    Fault("an algorithm that does not repeat was preferred");
  if (result.values == a.values || result.values == b.values) {
    Fault("a convolution was asked to run in place");
  }
  return Queue(handle, alpha, {a, b}, beta, result, problem,
               {workspace, size, 16});
}

}  // namespace

DESCRIPTOR_LIFE(Convolution)

cudnnStatus_t cudnnSetConvolution2dDescriptor(
    Convolution convolution, int pad_h, int pad_w, int stride_h, int stride_w,
    int dilation_h, int dilation_w, cudnnConvolutionMode_t, cudnnDataType_t) {
  const std::lock_guard lock(mutex);
  if (std::min({pad_h + 1, pad_w + 1, stride_h, stride_w, dilation_h,
                dilation_w}) < 1) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  Geometry& g = Alive(convolution);
  g = {{pad_h, pad_w},
       {stride_h, stride_w},
       {dilation_h, dilation_w},
       g.groups,
       g.math};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(Convolution convolution,
                                            int groups) {
  const std::lock_guard lock(mutex);
  Alive(convolution).groups = groups;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(Convolution convolution,
                                          cudnnMathType_t math) {
  const std::lock_guard lock(mutex);
  Alive(convolution).math = math;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionMathType(Convolution convolution,
                                          cudnnMathType_t* math) {
  const std::lock_guard lock(mutex);
  *math = Alive(convolution).math;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(
    cudnnHandle_t handle, Tensor x, Filter w, Convolution c, Tensor y, int most,
    int* count, cudnnConvolutionFwdAlgoPerf_t* ranking) {
  const std::lock_guard lock(mutex);
  return Rank(handle, {kForward, x, w, c, y}, most, count, ranking);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t handle, Filter w, Tensor y, Convolution c, Tensor x, int most,
    int* count, cudnnConvolutionBwdDataAlgoPerf_t* ranking) {
  const std::lock_guard lock(mutex);
  return Rank(handle, {kData, x, w, c, y}, most, count, ranking);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t handle, Tensor x, Tensor y, Convolution c, Filter w, int most,
    int* count, cudnnConvolutionBwdFilterAlgoPerf_t* ranking) {
  const std::lock_guard lock(mutex);
  return Rank(handle, {kFilter, x, w, c, y}, most, count, ranking);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(
    cudnnHandle_t, Tensor x, Filter w, Convolution c, Tensor y,
    cudnnConvolutionFwdAlgo_t algorithm, size_t* bytes) {
  const std::lock_guard lock(mutex);
  return Problem(kForward, x, w, c, y).Workspace(algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t, Filter w, Tensor y, Convolution c, Tensor x,
    cudnnConvolutionBwdDataAlgo_t algorithm, size_t* bytes) {
  const std::lock_guard lock(mutex);
  return Problem(kData, x, w, c, y).Workspace(algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t, Tensor x, Tensor y, Convolution c, Filter w,
    cudnnConvolutionBwdFilterAlgo_t algorithm, size_t* bytes) {
  const std::lock_guard lock(mutex);
  return Problem(kFilter, x, w, c, y).Workspace(algorithm, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha,
                                      Tensor x_is, const void* x, Filter w_is,
                                      const void* w, Convolution c,
                                      cudnnConvolutionFwdAlgo_t algorithm,
                                      void* workspace, size_t size,
                                      const void* beta, Tensor y_is, void* y) {
  const std::lock_guard lock(mutex);
  return Convolve(handle, {kForward, x_is, w_is, c, y_is}, algorithm, workspace,
                  size, alpha, {x_is, x}, {w_is, w}, beta, {y_is, y});
}

cudnnStatus_t cudnnConvolutionBackwardData(
    cudnnHandle_t handle, const void* alpha, Filter w_is, const void* w,
    Tensor y_is, const void* dy, Convolution c,
    cudnnConvolutionBwdDataAlgo_t algorithm, void* workspace, size_t size,
    const void* beta, Tensor x_is, void* dx) {
  const std::lock_guard lock(mutex);
  return Convolve(handle, {kData, x_is, w_is, c, y_is}, algorithm, workspace,
                  size, alpha, {w_is, w}, {y_is, dy}, beta, {x_is, dx});
}

cudnnStatus_t cudnnConvolutionBackwardFilter(
    cudnnHandle_t handle, const void* alpha, Tensor x_is, const void* x,
    Tensor y_is, const void* dy, Convolution c,
    cudnnConvolutionBwdFilterAlgo_t algorithm, void* workspace, size_t size,
    const void* beta, Filter w_is, void* dw) {
  const std::lock_guard lock(mutex);
  return Convolve(handle, {kFilter, x_is, w_is, c, y_is}, algorithm, workspace,
                  size, alpha, {x_is, x}, {y_is, dy}, beta, {w_is, dw});
}

}  // namespace simulated::cudnn
