// The engines' work for a card, in order, on Caffe's default stream.
//
// With graphs, work is held back until Submit. A run of work that comes a
// second time, with the same arguments, is captured as a CUDA graph, and from
// then on costs one launch. Nothing is assumed to repeat: the arguments are the
// key. A run that cannot be captured goes on being launched plainly.

#ifndef CAFFE_ENGINE_GPU_GPU_QUEUE_HPP_
#define CAFFE_ENGINE_GPU_GPU_QUEUE_HPP_

#include <cuda_runtime.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace caffe::engine {

class GpuQueue {
 public:
  using Work = std::function<void(cudaStream_t)>;

  explicit GpuQueue(bool graphs) : graphs_(graphs) {}

  /// The bytes of `key` must settle all that `work` does. Padding in them would
  /// only make equal work look different.
  template <typename... Key>
  void Push(Work work, const Key&... key) {
    if (!graphs_) return work(nullptr);
    held_.push_back(std::move(work));
    (key_.append(reinterpret_cast<const char*>(&key), sizeof key), ...);
  }

  void Submit();
  void Discard();

 private:
  bool graphs_;
  std::vector<Work> held_;
  std::string key_;
  struct Run {
    int times = 0;
    std::shared_ptr<void> graph;  ///< From the second time, if it was captured.
  };
  std::unordered_map<std::string, Run> seen_;
};

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_GPU_GPU_QUEUE_HPP_
