#include "caffe/engines/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>

#include "caffe/util/memory_limit.hpp"

namespace caffe::engines {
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

std::vector<float*> Scratch::Arrays(const std::vector<size_t>& sizes) {
  size_t total = 0;
  for (const size_t size : sizes) total += WholeLines(size);
  if (!buffer_ || capacity_ < total) {
    buffer_.reset();
    ClaimMemory(total);
    buffer_.reset(Allocate(total));
    if (!buffer_) throw std::bad_alloc();
    capacity_ = total;
  }
  char* next = static_cast<char*>(buffer_.get());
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

}  // namespace caffe::engines
