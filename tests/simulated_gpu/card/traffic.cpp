// Counts the device memory that a kernel moves.
//
// The losses' kernels are compiled with -fsanitize=thread, which makes each
// load and store call a function. Those functions are ours, not the
// sanitizer's. A launch is charged once for each 32-byte sector that it reads
// and once for each that it writes, as if the cache held everything within a
// launch and nothing between two.

#include <algorithm>

#include "card.hpp"

namespace simulated {
namespace {

constexpr size_t kSector = 32;

struct Traced {
  const char* start;
  size_t size;
  std::vector<bool> touched[2];  // Read, and written.
};

thread_local std::vector<Traced>* traced;

inline void Touch(const void* place, size_t size, bool written) {
  if (!settings.trace || !traced) return;
  for (Traced& block : *traced) {
    const size_t offset = static_cast<const char*>(place) - block.start;
    if (offset >= block.size) continue;
    const size_t last = std::min(offset + size, block.size) - 1;
    for (size_t i = offset / kSector; i <= last / kSector; ++i) {
      block.touched[written][i] = true;
    }
    return;
  }
}

}  // namespace

void Trace(const std::vector<Located>& arrays,
           const std::function<void()>& run) {
  std::vector<Traced> blocks;
  for (const auto& [block, offset] : arrays) {
    if (!block || block->card == kHost) continue;
    const std::vector<bool> none(block->size / kSector + 1);
    blocks.push_back({block->values(), block->size, {none, none}});
  }
  traced = &blocks;
  run();
  traced = nullptr;
  for (const Traced& block : blocks) {
    for (const std::vector<bool>& sectors : block.touched) {
      counts.traffic +=
          kSector * std::count(sectors.begin(), sectors.end(), true);
    }
  }
}

}  // namespace simulated

extern "C" {

#define HOOKS(size)                                                       \
  void __tsan_read##size(void* at) { simulated::Touch(at, size, false); } \
  void __tsan_write##size(void* at) { simulated::Touch(at, size, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
#undef HOOKS

void __tsan_read_range(void* at, size_t size) {
  simulated::Touch(at, size, false);
}
void __tsan_write_range(void* at, size_t size) {
  simulated::Touch(at, size, true);
}
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}
}
