#include "caffe/engine/gpu/cudnn_algorithms.hpp"

#include <optional>

#include "caffe/common.hpp"

namespace caffe::engine {
namespace {

/// The first of cuDNN's ranking that fits. `rank` and `size` are the two cuDNN
/// calls of one pass, which both take the handle and then `descriptors`.
template <typename Ranked, typename Rank, typename Size,
          typename... Descriptors>
auto Choose(const CudnnProblem& p, bool keep_math, Rank rank, Size size,
            Descriptors... descriptors) {
  constexpr int kMost = 32;
  Ranked ranking[kMost];
  int count = 0;
  // Under this math type the ranking has both those with tensor cores and the
  // rest.
  if (!keep_math)
    CUDNN_CHECK(
        cudnnSetConvolutionMathType(p.convolution, CUDNN_TENSOR_OP_MATH));
  if (rank(p.handle, descriptors..., kMost, &count, ranking) !=
      CUDNN_STATUS_SUCCESS)
    count = 0;
  std::optional<CudnnChoice<decltype(Ranked::algo)>> best;
  for (int i = 0; i < count; ++i) {
    const Ranked& next = ranking[i];
    if (next.status != CUDNN_STATUS_SUCCESS) continue;
    if (!keep_math) {
      // That one would round floats to half precision.
      if (next.mathType == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION) continue;
      CUDNN_CHECK(cudnnSetConvolutionMathType(p.convolution, next.mathType));
    }
    size_t workspace = 0;
    if (size(p.handle, descriptors..., next.algo, &workspace) !=
            CUDNN_STATUS_SUCCESS ||
        workspace > p.workspace_limit) {
      continue;
    }
    const bool repeats = next.determinism == CUDNN_DETERMINISTIC;
    if (repeats || !best) best = {next.algo, workspace, next.mathType};
    if (repeats) break;
  }
  return best;
}

}  // namespace

std::optional<CudnnChoices> ChooseAlgorithms(const CudnnProblem& p,
                                             bool keep_math) {
  const auto forward = Choose<cudnnConvolutionFwdAlgoPerf_t>(
      p, keep_math, cudnnGetConvolutionForwardAlgorithm_v7,
      cudnnGetConvolutionForwardWorkspaceSize, p.x, p.w, p.convolution, p.y);
  const auto data = Choose<cudnnConvolutionBwdDataAlgoPerf_t>(
      p, keep_math, cudnnGetConvolutionBackwardDataAlgorithm_v7,
      cudnnGetConvolutionBackwardDataWorkspaceSize, p.w, p.y, p.convolution,
      p.x);
  const auto filter = Choose<cudnnConvolutionBwdFilterAlgoPerf_t>(
      p, keep_math, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
      cudnnGetConvolutionBackwardFilterWorkspaceSize, p.x, p.y, p.convolution,
      p.w);
  if (!forward || !data || !filter) return {};
  return CudnnChoices{*forward, *data, *filter};
}

}  // namespace caffe::engine
