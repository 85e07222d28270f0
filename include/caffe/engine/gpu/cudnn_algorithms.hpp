// Chooses cuDNN's convolution algorithms, for the engine and for Caffe's own
// cuDNN layers. The choice follows cuDNN's ranking, not a timing, and prefers
// the algorithms that repeat bit for bit.

#ifndef CAFFE_ENGINE_GPU_CUDNN_ALGORITHMS_HPP_
#define CAFFE_ENGINE_GPU_CUDNN_ALGORITHMS_HPP_

#include <cudnn.h>

#include <cstddef>
#include <optional>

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
  cudnnMathType_t math;  ///< For the descriptor, when the algorithm runs.
};

struct CudnnChoices {
  CudnnChoice<cudnnConvolutionFwdAlgo_t> forward;
  CudnnChoice<cudnnConvolutionBwdDataAlgo_t> data;
  CudnnChoice<cudnnConvolutionBwdFilterAlgo_t> filter;
};

/// Nothing unless all three passes have an algorithm. With `keep_math`, they
/// all take the math type that the descriptor has. Otherwise it is overwritten.
std::optional<CudnnChoices> ChooseAlgorithms(const CudnnProblem& p,
                                             bool keep_math);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_GPU_CUDNN_ALGORITHMS_HPP_
