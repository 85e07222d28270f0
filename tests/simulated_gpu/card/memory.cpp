// Allocating, copying and setting memory.
//
// A device address lies outside what the processor can map, so the host dies if
// it follows one. Work is given the real place of the values when it runs.
// Addresses are never used twice, so a stale one is always found out.

#include <algorithm>
#include <cstdlib>
#include <map>

#include "card.hpp"

namespace simulated {
namespace {

constexpr size_t kAlignment = 256, kGuard = 256;
constexpr char kUnwritten = '\xff';  // NaN as a float, and -1 as an integer.
constexpr uintptr_t kFirstAddress = 0x00cd'a000'0000'0000;

uintptr_t next_address = kFirstAddress;
auto& allocations = *new std::map<uintptr_t, std::shared_ptr<Allocation>>;

struct Usage {
  size_t allocated = 0;
  size_t idle_in_pool = 0;  ///< Freed, but cudaMemGetInfo still misses it.
} usage[kCards];

size_t Rounded(size_t size) {
  return (size + kAlignment - 1) / kAlignment * kAlignment;
}

uintptr_t Number(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

/// One past the end counts as inside.
std::optional<Located> Lookup(const void* pointer) {
  auto after = allocations.upper_bound(Number(pointer));
  if (after == allocations.begin()) return {};
  const auto& [address, allocation] = *--after;
  const size_t offset = Number(pointer) - address;
  if (offset > allocation->size) return {};
  return Located{allocation, offset};
}

cudaError_t Allocate(void** pointer, size_t size, bool pooled) {
  const int card = CurrentCard();
  *pointer = nullptr;
  if (size == 0) return cudaSuccess;
  Usage& use = usage[card];
  const size_t reused = pooled ? std::min(use.idle_in_pool, Rounded(size)) : 0;
  if (MemoryInUse(card) + Rounded(size) - reused > settings.capacity) {
    return Refuse(cudaErrorMemoryAllocation);
  }
  use.idle_in_pool -= reused;
  use.allocated += Rounded(size);
  counts.peak = std::max<double>(counts.peak, MemoryInUse(card));
  *pointer = reinterpret_cast<void*>(next_address);
  allocations[next_address] = std::make_shared<Allocation>(card, size, pooled);
  next_address += Rounded(size) + kGuard;
  return cudaSuccess;
}

/// Work that is already queued keeps the values in being.
std::shared_ptr<Allocation> Free(void* pointer, bool pinned) {
  const auto node = allocations.extract(Number(pointer));
  if (!node || (node.mapped()->card == kHost) != pinned) {
    Fault("memory was freed twice, or by the wrong call");
  }
  const Allocation& freed = *node.mapped();
  if (!pinned) usage[freed.card].allocated -= Rounded(freed.size);
  if (freed.pooled) usage[freed.card].idle_in_pool += Rounded(freed.size);
  return node.mapped();
}

/// "API synchronization behavior" in CUDA's runtime reference says which copies
/// block. One that only may block counts as a wait, and completes nothing.
void Copy(void* to, const void* from, size_t size, cudaMemcpyKind kind,
          cudaStream_t stream, bool asynchronous) {
  if (size == 0) return;
  const bool reads_card = IsDeviceAddress(from),
             writes_card = IsDeviceAddress(to);
  if (kind != cudaMemcpyDefault && kind != 2 * reads_card + writes_card) {
    Fault("a copy's direction does not match its pointers");
  }
  if (reads_card != writes_card) {
    (reads_card ? counts.downloaded : counts.uploaded) += size;
  }
  const bool pageable_from = !reads_card && !IsPinned(from);
  const bool pageable_to = !writes_card && !IsPinned(to);
  Task task{"a copy",
            {{pageable_to ? nullptr : to, pageable_to ? 0 : size, 1},
             {pageable_from ? nullptr : from, pageable_from ? 0 : size, 1}}};
  task.crosses_cards = true;
  std::vector<char> staged;
  if (pageable_from && settings.arithmetic) {
    staged.assign(static_cast<const char*>(from),
                  static_cast<const char*>(from) + size);
  }
  task.run = [=, staged = std::move(staged)](void* const* at) {
    std::memmove(pageable_to ? to : at[0],
                 pageable_from ? staged.data() : at[1], size);
  };
  if (!settings.arithmetic && !writes_card) std::memset(to, 0, size);
  const bool stages = pageable_from && writes_card;
  if (stages && !asynchronous) {
    // The work before it is done on return, but the copy itself need not be.
    const double before = waits;
    Wait(stream, "cudaMemcpy");
    waits = before;
  }
  waits += stages;
  Submit(stream, std::move(task));
  if (stages || (reads_card && writes_card)) return;
  if (!asynchronous || pageable_to || pageable_from) Wait(stream, "cudaMemcpy");
}

}  // namespace

Allocation::Allocation(int card, size_t size, bool pooled)
    : card(card), size(size), pooled(pooled) {}

Allocation::~Allocation() {
  if (!guarded_) return;
  for (const char* guard : {guarded_, guarded_ + kGuard + size}) {
    if (std::count(guard, guard + kGuard, kUnwritten) != kGuard) {
      Fault("something wrote outside a block of " + std::to_string(size) +
            " bytes");
    }
  }
  std::free(guarded_);
}

char* Allocation::values() {
  if (released) Fault("work ran after the cudaFreeAsync of its memory");
  if (!guarded_) {
    const size_t whole = Rounded(size) + 2 * kGuard;
    guarded_ = static_cast<char*>(std::aligned_alloc(kAlignment, whole));
    if (!guarded_) Fault("the host has no room for the card's memory");
    std::memset(guarded_, kUnwritten, whole);
  }
  return guarded_ + kGuard;
}

bool IsDeviceAddress(const void* pointer) {
  return Number(pointer) >= kFirstAddress && Number(pointer) < next_address;
}

bool IsPinned(const void* pointer) {
  return !IsDeviceAddress(pointer) && Lookup(pointer);
}

Located Locate(const Operand& operand, const std::string& user) {
  if (!operand.pointer && !operand.size) return {};
  const std::optional<Located> found = Lookup(operand.pointer);
  if (!found) {
    Fault(user + (IsDeviceAddress(operand.pointer)
                      ? " was given a stale pointer, to freed memory"
                      : " was given a host pointer"));
  }
  if (found->offset + operand.size > found->allocation->size) {
    Fault(user + " would run past the end of its memory");
  }
  if (Number(operand.pointer) % operand.alignment) {
    Fault(user + " was given a misaligned pointer");
  }
  return *found;
}

size_t MemoryInUse(int card) {
  return usage[card].allocated + usage[card].idle_in_pool;
}

size_t LiveAllocations() { return allocations.size(); }

void TrimPools() { usage[CurrentCard()].idle_in_pool = 0; }

}  // namespace simulated

using namespace simulated;

cudaError_t cudaMalloc(void** pointer, size_t size) {
  const std::lock_guard lock(mutex);
  return Allocate(pointer, size, false);
}

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  if (!settings.pools) return Refuse(cudaErrorNotSupported);
  Note(stream, "cudaMallocAsync", [] {});
  return Allocate(pointer, size, true);
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  const std::lock_guard lock(mutex);
  CurrentCard();
  *pointer = nullptr;
  if (size == 0) return cudaSuccess;
  const auto allocation = std::make_shared<Allocation>(kHost, size, false);
  *pointer = allocation->values();
  allocations[Number(*pointer)] = allocation;
  return cudaSuccess;
}

// These two may synchronize. So they count as waits, and complete nothing.

cudaError_t cudaFree(void* pointer) {
  const std::lock_guard lock(mutex);
  CurrentCard();
  if (!pointer) return cudaSuccess;
  ++waits;
  const std::shared_ptr<Allocation> freed = Free(pointer, false);
  freed->released = freed->pooled;  // For that, it is known not to.
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  const std::lock_guard lock(mutex);
  CurrentCard();
  if (!pointer) return cudaSuccess;
  ++waits;
  Free(pointer, true);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  if (!settings.pools) return Refuse(cudaErrorNotSupported);
  if (!pointer) return cudaSuccess;
  const std::shared_ptr<Allocation> freed = Free(pointer, false);
  if (freed->card != CurrentCard()) {
    Fault("cudaFreeAsync was queued on another card than its memory's");
  }
  Note(stream, "cudaFreeAsync", [freed] { freed->released = true; });
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard lock(mutex);
  *total = settings.capacity;
  *free = *total - std::min(*total, MemoryInUse(CurrentCard()));
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size,
                       cudaMemcpyKind kind) {
  const std::lock_guard lock(mutex);
  Copy(to, from, size, kind, nullptr, false);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  Copy(to, from, size, kind, stream, true);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size,
                            cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  if (size == 0) return cudaSuccess;
  Submit(stream, {"cudaMemset", {{to, size, 1}}, [=](void* const* at) {
                    std::memset(at[0], byte, size);
                  }});
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int byte, size_t size) {
  return cudaMemsetAsync(to, byte, size, nullptr);
}
