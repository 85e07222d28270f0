// Memory that tensors share because their lives do not overlap.
//
//     Memory a = pool.Borrow(size);
//     Memory b = a;             // An alias: the block returns with the last.
//     a.reset(), b.reset();
//     pool.Borrow(size);        // The same addresses again, still in the
//     cache.
//
// The same sequence of calls gives the same addresses, as a CUDA graph needs.

#ifndef CAFFE_ENGINE_MEMORY_POOL_HPP_
#define CAFFE_ENGINE_MEMORY_POOL_HPP_

#include <cstddef>
#include <functional>
#include <list>
#include <map>
#include <memory>

namespace caffe::engine {

using Memory = std::shared_ptr<void>;

/// For one thread at a time. It must outlive what it lends.
class MemoryPool {
 public:
  explicit MemoryPool(std::function<Memory(size_t)> allocate)
      : allocate_(std::move(allocate)) {}

  Memory Borrow(size_t size);
  /// Makes sure that so much is idle. Growing by one chunk leaves fewer gaps
  /// than growing for each tensor does.
  void Reserve(size_t size);
  size_t capacity() const;
  /// The part of that which is not lent.
  size_t idle() const;

 private:
  struct Chunk {
    Memory memory;
    size_t size;
    std::map<size_t, size_t> gaps;  ///< Sizes, by offset.

    void Return(size_t offset, size_t bytes);
  };

  void DropIdleChunks();
  void Grow(size_t size);

  std::function<Memory(size_t)> allocate_;
  std::list<Chunk> chunks_;
};

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_MEMORY_POOL_HPP_
