#ifndef CAFFE_SYSTEM_MEMORY_LIMIT_HPP_
#define CAFFE_SYSTEM_MEMORY_LIMIT_HPP_

#include <cstddef>
#include <functional>
#include <vector>

// Linux grants memory that it does not have, and kills the process that uses
// it. These ask first, and throw an Error that says how much is needed.
namespace caffe {

template <typename Dtype>
class Blob;
template <typename Dtype>
class Net;

/// For a total that is about to be allocated. A small one is not checked.
void RequireMemory(size_t bytes, bool on_gpu = false);

/// For one allocation on the host. Small ones are checked once they add up.
void ClaimMemory(size_t bytes);

/// In GPU builds: cudaMalloc or, if `pooled`, cudaMallocAsync.
void* AllocateOnGpu(size_t bytes, bool pooled = false);

/// For the blobs that a pass through layers start to end will fill, and in
/// training for their gradients. `fills_tops` can leave layers out.
template <typename Dtype>
void CheckPassFits(Net<Dtype>& net, int start, int end,
                   const std::function<bool(int)>& fills_tops = nullptr);

/// For the parameters' gradients and the solver's history.
template <typename Dtype>
void CheckUpdateFits(const std::vector<Blob<Dtype>*>& parameters);

}  // namespace caffe

#endif  // CAFFE_SYSTEM_MEMORY_LIMIT_HPP_
