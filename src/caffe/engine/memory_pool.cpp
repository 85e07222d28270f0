#include "caffe/engine/memory_pool.hpp"

#include <algorithm>

namespace caffe::engine {

Memory MemoryPool::Borrow(size_t size) {
  constexpr size_t kAlignment = 256;
  size = (size / kAlignment + 1) * kAlignment;
  for (Chunk& chunk : chunks_) {
    for (const auto [offset, room] : chunk.gaps) {
      if (room < size) continue;
      chunk.gaps.erase(offset);
      if (room > size) chunk.gaps[offset + size] = room - size;
      return {static_cast<char*>(chunk.memory.get()) + offset,
              [&chunk, at = offset, size](void*) { chunk.Return(at, size); }};
    }
  }
  Grow(size);
  return Borrow(size - 1);
}

size_t MemoryPool::capacity() const {
  size_t total = 0;
  for (const Chunk& chunk : chunks_) total += chunk.size;
  return total;
}

size_t MemoryPool::idle() const {
  size_t total = 0;
  for (const Chunk& chunk : chunks_) {
    for (const auto [offset, room] : chunk.gaps) total += room;
  }
  return total;
}

void MemoryPool::DropIdleChunks() {
  chunks_.remove_if([](const Chunk& chunk) {
    return !chunk.gaps.empty() && chunk.gaps.begin()->second == chunk.size;
  });
}

void MemoryPool::Reserve(size_t size) {
  if (size <= idle()) return;
  DropIdleChunks();
  // Each tensor is rounded up, and the convolutions borrow a little too.
  size = size - idle() + size / 1024 + (4 << 20);
  chunks_.push_back({allocate_(size), size, {{0, size}}});
}

void MemoryPool::Grow(size_t size) {
  // Idle chunks were too small, so the new one takes their place. The capacity
  // never falls, and so it settles.
  const size_t before = capacity();
  DropIdleChunks();
  constexpr size_t kLeast = 4 << 20, kEnough = 128 << 20;
  size = std::max({size, before - capacity(),
                   std::clamp(std::max(4 * size, before), kLeast, kEnough)});
  chunks_.push_back({allocate_(size), size, {{0, size}}});
}

void MemoryPool::Chunk::Return(size_t offset, size_t bytes) {
  auto next = gaps.lower_bound(offset);
  if (next != gaps.end() && next->first == offset + bytes) {
    bytes += next->second;
    next = gaps.erase(next);
  }
  if (next != gaps.begin()) {
    auto& [start, room] = *std::prev(next);
    if (start + room == offset) {
      room += bytes;
      return;
    }
  }
  gaps[offset] = bytes;
}

}  // namespace caffe::engine
