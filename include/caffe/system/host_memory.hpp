#ifndef CAFFE_SYSTEM_HOST_MEMORY_HPP_
#define CAFFE_SYSTEM_HOST_MEMORY_HPP_

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <vector>

namespace caffe {

/// malloc, but on a cache line, and on huge pages if the block is large.
void* Allocate(size_t size);

/// Working memory that grows to the largest request.
class Scratch {
 public:
  /// Aligned arrays of these sizes in bytes, good until the next call.
  std::vector<float*> Arrays(const std::vector<size_t>& sizes);
  float* Array(size_t size);

 private:
  std::unique_ptr<void, void (*)(void*)> buffer_{nullptr, std::free};
  size_t capacity_ = 0;
};

/// Arrays from the Scratch that all the convolvers run by this thread share.
std::vector<float*> HostScratch(const std::vector<size_t>& sizes);

}  // namespace caffe

#endif  // CAFFE_SYSTEM_HOST_MEMORY_HPP_
