#include "caffe/engine/gpu/gpu_queue.hpp"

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
    const auto [entry, first] = seen_.try_emplace(std::move(key));
    if (!first) {
      if (!entry->second) entry->second = Capture(run);
      const auto graph = static_cast<cudaGraphExec_t>(entry->second.get());
      return Check(cudaGraphLaunch(graph, nullptr));
    }
  }
  for (const Work& work : run) work(nullptr);
}

}  // namespace caffe::engine
