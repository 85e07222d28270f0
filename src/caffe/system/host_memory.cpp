#include "caffe/system/host_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>

#include "caffe/system/memory_limit.hpp"

namespace caffe {
namespace {

constexpr size_t kCacheLine = 64;

size_t WholeLines(size_t size) {
  return (size + kCacheLine - 1) / kCacheLine * kCacheLine;
}

}  // namespace

void* Allocate(size_t size) {
  void* block = std::aligned_alloc(kCacheLine, WholeLines(size ? size : 1));
#ifdef MADV_HUGEPAGE
  constexpr size_t kTwoHugePages = 4 << 20;
  if (block && size >= kTwoHugePages) {
    // Only a hint, so a refusal does not matter.
    const size_t past = reinterpret_cast<uintptr_t>(block) % getpagesize();
    madvise(static_cast<char*>(block) - past, size + past, MADV_HUGEPAGE);
  }
#endif
  return block;
}

float* Scratch::Array(size_t size) {
  if (!buffer_ || capacity_ < size) {
    buffer_.reset();
    ClaimMemory(size);
    buffer_.reset(Allocate(size));
    if (!buffer_) throw std::bad_alloc();
    capacity_ = size;
  }
  return static_cast<float*>(buffer_.get());
}

std::vector<float*> Scratch::Arrays(const std::vector<size_t>& sizes) {
  size_t total = 0;
  for (const size_t size : sizes) total += WholeLines(size);
  char* next = reinterpret_cast<char*>(Array(total));
  std::vector<float*> arrays;
  for (const size_t size : sizes) {
    arrays.push_back(reinterpret_cast<float*>(next));
    next += WholeLines(size);
  }
  return arrays;
}

std::vector<float*> HostScratch(const std::vector<size_t>& sizes) {
  thread_local Scratch scratch;
  return scratch.Arrays(sizes);
}

}  // namespace caffe
