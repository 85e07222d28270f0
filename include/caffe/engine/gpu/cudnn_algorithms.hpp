// Chooses cuDNN's convolution algorithms, for the engine and for Caffe's own
// cuDNN layers. The choice follows cuDNN's ranking, not a timing, and prefers
// the algorithms that repeat bit for bit.

#ifndef CAFFE_ENGINE_GPU_CUDNN_ALGORITHMS_HPP_
#define CAFFE_ENGINE_GPU_CUDNN_ALGORITHMS_HPP_

#include <cudnn.h>

#include <cstddef>

namespace caffe::engine {

struct CudnnProblem {
  cudnnHandle_t handle;
  cudnnTensorDescriptor_t x;
  cudnnFilterDescriptor_t w;
  cudnnConvolutionDescriptor_t convolution;
  cudnnTensorDescriptor_t y;
  size_t workspace_limit;
};

template <typename Algorithm>
struct CudnnChoice {
  Algorithm algorithm;
  size_t workspace;
};

CudnnChoice<cudnnConvolutionFwdAlgo_t> ChooseForward(const CudnnProblem& p);
CudnnChoice<cudnnConvolutionBwdDataAlgo_t> ChooseData(const CudnnProblem& p);
CudnnChoice<cudnnConvolutionBwdFilterAlgo_t> ChooseFilter(
    const CudnnProblem& p);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_GPU_CUDNN_ALGORITHMS_HPP_
