#include "caffe/engine/gpu/cudnn_algorithms.hpp"

#include <optional>

#include "caffe/common.hpp"

namespace caffe::engine {
namespace {

/// The first of cuDNN's ranking that fits. `rank` and `size` are the two cuDNN
/// calls of one pass, which both start with `descriptors`.
template <typename Ranked, typename Rank, typename Size,
          typename... Descriptors>
CudnnChoice<decltype(Ranked::algo)> Choose(size_t limit, Rank rank, Size size,
                                           Descriptors... descriptors) {
  constexpr int kMost = 32;
  Ranked ranking[kMost];
  int count = 0;
  CUDNN_CHECK(rank(descriptors..., kMost, &count, ranking));
  std::optional<CudnnChoice<decltype(Ranked::algo)>> unrepeatable;
  for (int i = 0; i < count; ++i) {
    // The ranking mixes math types, so ask again under the descriptor's own.
    size_t workspace = 0;
    if (ranking[i].status != CUDNN_STATUS_SUCCESS ||
        size(descriptors..., ranking[i].algo, &workspace) !=
            CUDNN_STATUS_SUCCESS ||
        workspace > limit) {
      continue;
    }
    if (ranking[i].determinism == CUDNN_DETERMINISTIC) {
      return {ranking[i].algo, workspace};
    }
    if (!unrepeatable) unrepeatable = {ranking[i].algo, workspace};
  }
  REFUSE_IF(!unrepeatable) << "cuDNN has no algorithm for this convolution. "
                              "Add `engine: CAFFE` to its convolution_param.";
  return *unrepeatable;
}

}  // namespace

CudnnChoice<cudnnConvolutionFwdAlgo_t> ChooseForward(const CudnnProblem& p) {
  return Choose<cudnnConvolutionFwdAlgoPerf_t>(
      p.workspace_limit, cudnnGetConvolutionForwardAlgorithm_v7,
      cudnnGetConvolutionForwardWorkspaceSize, p.handle, p.x, p.w,
      p.convolution, p.y);
}

CudnnChoice<cudnnConvolutionBwdDataAlgo_t> ChooseData(const CudnnProblem& p) {
  return Choose<cudnnConvolutionBwdDataAlgoPerf_t>(
      p.workspace_limit, cudnnGetConvolutionBackwardDataAlgorithm_v7,
      cudnnGetConvolutionBackwardDataWorkspaceSize, p.handle, p.w, p.y,
      p.convolution, p.x);
}

CudnnChoice<cudnnConvolutionBwdFilterAlgo_t> ChooseFilter(
    const CudnnProblem& p) {
  return Choose<cudnnConvolutionBwdFilterAlgoPerf_t>(
      p.workspace_limit, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
      cudnnGetConvolutionBackwardFilterWorkspaceSize, p.handle, p.x, p.y,
      p.convolution, p.w);
}

}  // namespace caffe::engine
