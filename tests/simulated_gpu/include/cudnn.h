// The part of cuDNN that Caffe calls, for the simulated card.

#ifndef SIMULATED_GPU_CUDNN_H_
#define SIMULATED_GPU_CUDNN_H_

#include <cuda_runtime.h>

#define CUDNN_VERSION 91900
#define CUDNN_LRN_MAX_N 16

enum cudnnStatus_t {
  CUDNN_STATUS_SUCCESS,
  CUDNN_STATUS_BAD_PARAM = 2000,
  CUDNN_STATUS_NOT_SUPPORTED = 3000,
};
enum cudnnDataType_t {
  CUDNN_DATA_FLOAT,
  CUDNN_DATA_DOUBLE,
  CUDNN_DATA_BFLOAT16
};
enum cudnnTensorFormat_t { CUDNN_TENSOR_NCHW, CUDNN_TENSOR_NHWC };
enum cudnnMathType_t {
  CUDNN_DEFAULT_MATH,
  CUDNN_TENSOR_OP_MATH,
  CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION,
  CUDNN_FMA_MATH,
};
enum cudnnDeterminism_t { CUDNN_NON_DETERMINISTIC, CUDNN_DETERMINISTIC };
enum cudnnConvolutionMode_t { CUDNN_CROSS_CORRELATION = 1 };
enum cudnnNanPropagation_t { CUDNN_PROPAGATE_NAN = 1 };
enum cudnnActivationMode_t {
  CUDNN_ACTIVATION_SIGMOID,
  CUDNN_ACTIVATION_RELU,
  CUDNN_ACTIVATION_TANH,
};
enum cudnnPoolingMode_t {
  CUDNN_POOLING_MAX,
  CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING,
};
enum cudnnSoftmaxAlgorithm_t { CUDNN_SOFTMAX_ACCURATE = 1 };
enum cudnnSoftmaxMode_t { CUDNN_SOFTMAX_MODE_CHANNEL = 1 };
enum cudnnLRNMode_t { CUDNN_LRN_CROSS_CHANNEL_DIM1 };
enum cudnnDivNormMode_t { CUDNN_DIVNORM_PRECOMPUTED_MEANS };
enum cudnnConvolutionFwdAlgo_t : int {
  CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM = 0,
  CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING = 5,
};
enum cudnnConvolutionBwdDataAlgo_t : int { CUDNN_CONVOLUTION_BWD_DATA_ALGO_0 };
enum cudnnConvolutionBwdFilterAlgo_t : int {
  CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0
};

using cudnnHandle_t = struct cudnnContext*;
using cudnnTensorDescriptor_t = struct cudnnTensorStruct*;
using cudnnFilterDescriptor_t = struct cudnnFilterStruct*;
using cudnnConvolutionDescriptor_t = struct cudnnConvolutionStruct*;
using cudnnActivationDescriptor_t = struct cudnnActivationStruct*;
using cudnnPoolingDescriptor_t = struct cudnnPoolingStruct*;
using cudnnLRNDescriptor_t = struct cudnnLRNStruct*;

namespace simulated {

template <typename Algorithm>
struct Ranked {
  Algorithm algo;
  cudnnStatus_t status;
  cudnnDeterminism_t determinism;
  cudnnMathType_t mathType;
};

// Short names, for the declarations below.
using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Convolution = cudnnConvolutionDescriptor_t;

}  // namespace simulated

using cudnnConvolutionFwdAlgoPerf_t =
    simulated::Ranked<cudnnConvolutionFwdAlgo_t>;
using cudnnConvolutionBwdDataAlgoPerf_t =
    simulated::Ranked<cudnnConvolutionBwdDataAlgo_t>;
using cudnnConvolutionBwdFilterAlgoPerf_t =
    simulated::Ranked<cudnnConvolutionBwdFilterAlgo_t>;

namespace simulated::cudnn {

const char* cudnnGetErrorString(cudnnStatus_t);
cudnnStatus_t cudnnCreate(cudnnHandle_t*);
cudnnStatus_t cudnnDestroy(cudnnHandle_t);
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t);

cudnnStatus_t cudnnCreateTensorDescriptor(Tensor*);
cudnnStatus_t cudnnDestroyTensorDescriptor(Tensor);
cudnnStatus_t cudnnSetTensor4dDescriptor(Tensor, cudnnTensorFormat_t,
                                         cudnnDataType_t, int n, int c, int h,
                                         int w);
cudnnStatus_t cudnnSetTensor4dDescriptorEx(Tensor, cudnnDataType_t, int n,
                                           int c, int h, int w, int n_stride,
                                           int c_stride, int h_stride,
                                           int w_stride);
cudnnStatus_t cudnnCreateFilterDescriptor(Filter*);
cudnnStatus_t cudnnDestroyFilterDescriptor(Filter);
cudnnStatus_t cudnnSetFilter4dDescriptor(Filter, cudnnDataType_t,
                                         cudnnTensorFormat_t, int k, int c,
                                         int h, int w);

cudnnStatus_t cudnnCreateConvolutionDescriptor(Convolution*);
cudnnStatus_t cudnnDestroyConvolutionDescriptor(Convolution);
cudnnStatus_t cudnnSetConvolution2dDescriptor(Convolution, int pad_h, int pad_w,
                                              int stride_h, int stride_w,
                                              int dilation_h, int dilation_w,
                                              cudnnConvolutionMode_t,
                                              cudnnDataType_t);
cudnnStatus_t cudnnSetConvolutionGroupCount(Convolution, int groups);
cudnnStatus_t cudnnSetConvolutionMathType(Convolution, cudnnMathType_t);
cudnnStatus_t cudnnGetConvolutionMathType(Convolution, cudnnMathType_t*);

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(
    cudnnHandle_t, Tensor x, Filter, Convolution, Tensor y, int most,
    int* count, cudnnConvolutionFwdAlgoPerf_t*);
cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t, Filter, Tensor y, Convolution, Tensor x, int most,
    int* count, cudnnConvolutionBwdDataAlgoPerf_t*);
cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t, Tensor x, Tensor y, Convolution, Filter, int most,
    int* count, cudnnConvolutionBwdFilterAlgoPerf_t*);
cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, Tensor x,
                                                      Filter, Convolution,
                                                      Tensor y,
                                                      cudnnConvolutionFwdAlgo_t,
                                                      size_t*);
cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t, Filter, Tensor y, Convolution, Tensor x,
    cudnnConvolutionBwdDataAlgo_t, size_t*);
cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t, Tensor x, Tensor y, Convolution, Filter,
    cudnnConvolutionBwdFilterAlgo_t, size_t*);
cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t, const void* alpha, Tensor,
                                      const void* x, Filter, const void* w,
                                      Convolution, cudnnConvolutionFwdAlgo_t,
                                      void* workspace, size_t, const void* beta,
                                      Tensor, void* y);
cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t, const void* alpha,
                                           Filter, const void* w, Tensor,
                                           const void* dy, Convolution,
                                           cudnnConvolutionBwdDataAlgo_t,
                                           void* workspace, size_t,
                                           const void* beta, Tensor, void* dx);
cudnnStatus_t cudnnConvolutionBackwardFilter(
    cudnnHandle_t, const void* alpha, Tensor, const void* x, Tensor,
    const void* dy, Convolution, cudnnConvolutionBwdFilterAlgo_t,
    void* workspace, size_t, const void* beta, Filter, void* dw);
cudnnStatus_t cudnnAddTensor(cudnnHandle_t, const void* alpha, Tensor,
                             const void* bias, const void* beta, Tensor,
                             void* y);
cudnnStatus_t cudnnConvolutionBackwardBias(cudnnHandle_t, const void* alpha,
                                           Tensor, const void* dy,
                                           const void* beta, Tensor, void* db);

cudnnStatus_t cudnnCreateActivationDescriptor(cudnnActivationDescriptor_t*);
cudnnStatus_t cudnnDestroyActivationDescriptor(cudnnActivationDescriptor_t);
cudnnStatus_t cudnnSetActivationDescriptor(cudnnActivationDescriptor_t,
                                           cudnnActivationMode_t,
                                           cudnnNanPropagation_t, double);
cudnnStatus_t cudnnActivationForward(cudnnHandle_t, cudnnActivationDescriptor_t,
                                     const void* alpha, Tensor, const void* x,
                                     const void* beta, Tensor, void* y);
cudnnStatus_t cudnnActivationBackward(cudnnHandle_t,
                                      cudnnActivationDescriptor_t,
                                      const void* alpha, Tensor, const void* y,
                                      Tensor, const void* dy, Tensor,
                                      const void* x, const void* beta, Tensor,
                                      void* dx);

cudnnStatus_t cudnnCreatePoolingDescriptor(cudnnPoolingDescriptor_t*);
cudnnStatus_t cudnnDestroyPoolingDescriptor(cudnnPoolingDescriptor_t);
cudnnStatus_t cudnnSetPooling2dDescriptor(cudnnPoolingDescriptor_t,
                                          cudnnPoolingMode_t,
                                          cudnnNanPropagation_t, int h, int w,
                                          int pad_h, int pad_w, int stride_h,
                                          int stride_w);
cudnnStatus_t cudnnPoolingForward(cudnnHandle_t, cudnnPoolingDescriptor_t,
                                  const void* alpha, Tensor, const void* x,
                                  const void* beta, Tensor, void* y);
cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t, cudnnPoolingDescriptor_t,
                                   const void* alpha, Tensor, const void* y,
                                   Tensor, const void* dy, Tensor,
                                   const void* x, const void* beta, Tensor,
                                   void* dx);

cudnnStatus_t cudnnSoftmaxForward(cudnnHandle_t, cudnnSoftmaxAlgorithm_t,
                                  cudnnSoftmaxMode_t, const void* alpha, Tensor,
                                  const void* x, const void* beta, Tensor,
                                  void* y);
cudnnStatus_t cudnnSoftmaxBackward(cudnnHandle_t, cudnnSoftmaxAlgorithm_t,
                                   cudnnSoftmaxMode_t, const void* alpha,
                                   Tensor, const void* y, Tensor,
                                   const void* dy, const void* beta, Tensor,
                                   void* dx);

cudnnStatus_t cudnnCreateLRNDescriptor(cudnnLRNDescriptor_t*);
cudnnStatus_t cudnnDestroyLRNDescriptor(cudnnLRNDescriptor_t);
cudnnStatus_t cudnnSetLRNDescriptor(cudnnLRNDescriptor_t, unsigned n,
                                    double alpha, double beta, double k);
cudnnStatus_t cudnnLRNCrossChannelForward(cudnnHandle_t, cudnnLRNDescriptor_t,
                                          cudnnLRNMode_t, const void* alpha,
                                          Tensor, const void* x,
                                          const void* beta, Tensor, void* y);
cudnnStatus_t cudnnLRNCrossChannelBackward(cudnnHandle_t, cudnnLRNDescriptor_t,
                                           cudnnLRNMode_t, const void* alpha,
                                           Tensor, const void* y, Tensor,
                                           const void* dy, Tensor,
                                           const void* x, const void* beta,
                                           Tensor, void* dx);
cudnnStatus_t cudnnDivisiveNormalizationForward(
    cudnnHandle_t, cudnnLRNDescriptor_t, cudnnDivNormMode_t, const void* alpha,
    Tensor, const void* x, const void* means, void* scratch1, void* scratch2,
    const void* beta, Tensor, void* y);
cudnnStatus_t cudnnDivisiveNormalizationBackward(
    cudnnHandle_t, cudnnLRNDescriptor_t, cudnnDivNormMode_t, const void* alpha,
    Tensor, const void* x, const void* means, const void* dy, void* scratch1,
    void* scratch2, const void* beta, Tensor, void* dx, void* d_means);

}  // namespace simulated::cudnn

using namespace simulated::cudnn;

#endif  // SIMULATED_GPU_CUDNN_H_
