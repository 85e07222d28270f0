#include "caffe/engine/gpu/gpu_queue.hpp"

#include <glog/logging.h>

#include <utility>

#include "kernels/launch.cuh"

namespace caffe::engine {
namespace {

using kernels::cuda::Check;

std::shared_ptr<void> Capture(const std::vector<GpuQueue::Work>& run) {
  // The default stream cannot be captured, though a graph can run on it.
  cudaStream_t stream;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const std::shared_ptr<void> own_stream(stream, cudaStreamDestroy);
  // Relaxed: other threads go on loading data, and a library may load a kernel.
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  cudaGraph_t graph = nullptr;
  try {
    for (const GpuQueue::Work& work : run) work(stream);
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess)
      cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  Check(cudaStreamEndCapture(stream, &graph));
  const std::shared_ptr<void> own_graph(graph, cudaGraphDestroy);
  cudaGraphExec_t ready;
  Check(cudaGraphInstantiateWithFlags(&ready, graph, 0));
  return {ready, cudaGraphExecDestroy};
}

/// Null if it fails. Captured work has not run, so nothing is lost.
std::shared_ptr<void> TryCapture(const std::vector<GpuQueue::Work>& run) {
  try {
    return Capture(run);
  } catch (const std::exception& error) {
    LOG_FIRST_N(WARNING, 1) << "Running without a CUDA graph, which could not "
                            << "be made. " << error.what();
    return nullptr;
  }
}

}  // namespace

void GpuQueue::Discard() {
  held_.clear();
  key_.clear();
}

void GpuQueue::Submit() {
  constexpr size_t kWorthAGraph = 4, kMostRuns = 512;
  const std::vector<Work> run = std::exchange(held_, {});
  std::string key = std::exchange(key_, {});
  if (run.size() >= kWorthAGraph) {
    if (seen_.size() >= kMostRuns) seen_.clear();
    Run& seen = seen_[std::move(key)];
    if (seen.times < 2 && ++seen.times == 2) seen.graph = TryCapture(run);
    if (const auto graph = static_cast<cudaGraphExec_t>(seen.graph.get())) {
      return Check(cudaGraphLaunch(graph, nullptr));
    }
  }
  for (const Work& work : run) work(nullptr);
}

}  // namespace caffe::engine
