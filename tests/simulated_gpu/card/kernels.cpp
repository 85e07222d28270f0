// Runs kernels. Blocks run one after another, and a thread runs until it ends
// or meets a barrier. Only then does the next thread need a stack of its own,
// so a kernel without barriers is a plain loop.

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "card.hpp"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simulated {
namespace {

constexpr unsigned kMostThreads = 1024, kWarp = 32;

struct Fiber {
  void* context[5];
};

/// The threads of a block or a warp, at a barrier.
struct Meeting {
  std::vector<Fiber*> waiting;
  // A thread can be a round ahead of those that still read the last one.
  uint64_t values[2][kMostThreads];
  int round = 0;
};

Thread kernel_thread;
void* const* kernel_arguments;
unsigned started, finished;
Fiber host_fiber, *running = &host_fiber;
auto &ready_fibers = *new std::vector<Fiber*>,
     &idle_fibers = *new std::vector<Fiber*>;
Meeting &block_meeting = *new Meeting, *const warp_meetings =
                                           new Meeting[kMostThreads / kWarp];

// swapcontext would make a system call each time.
[[gnu::noinline]] void Jump(Fiber* to) { __builtin_longjmp(to->context, 1); }

void RunThreads();

[[gnu::noinline]] void StartFiber() {
  // The odd size keeps the stacks from sharing the same lines of the cache.
  constexpr size_t kStack = (64 << 10) + 320;
  running = new Fiber;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[kStack], 0, kStack};
  makecontext(&context, RunThreads, 0);
  setcontext(&context);
}

Fiber* Pop(std::vector<Fiber*>& fibers) {
  Fiber* last = fibers.back();
  fibers.pop_back();
  return last;
}

/// Lets others run until someone resumes this fiber. Threads that a barrier
/// has released come first, so that a warp gets as far ahead as it may.
[[gnu::noinline]] void Suspend() {
  if (__builtin_setjmp(running->context)) return;
  if (!ready_fibers.empty()) {
    running = Pop(ready_fibers);
  } else if (started == blockDim.x) {
    if (finished < started) Fault("not every thread reached a barrier");
    running = &host_fiber;
  } else if (!idle_fibers.empty()) {
    running = Pop(idle_fibers);
  } else {
    StartFiber();
  }
  Jump(running);
}

void RunThreads() {
  for (;;) {
    const unsigned size = blockDim.x;
    const bool reversed = settings.reversed;
    while (started < size) {
      threadIdx.x = reversed ? size - ++started : started++;
      kernel_thread(kernel_arguments);
      ++finished;
    }
    idle_fibers.push_back(running);
    Suspend();
  }
}

const uint64_t* Meet(Meeting& meeting, unsigned size, uint64_t value) {
  const unsigned self = threadIdx.x;
  uint64_t* values = meeting.values[meeting.round];
  values[self % size] = value;
  if (meeting.waiting.size() + 1 < size) {
    meeting.waiting.push_back(running);
    Suspend();
    threadIdx.x = self;
  } else {
    ready_fibers.insert(ready_fibers.end(), meeting.waiting.begin(),
                        meeting.waiting.end());
    meeting.waiting.clear();
    meeting.round ^= 1;
  }
  return values;
}

void RunGrid(dim3 grid, dim3 block) {
  gridDim = grid;
  blockDim = block;
  threadIdx = {0, 0, 0};
  const uint64_t blocks = uint64_t{grid.x} * grid.y;
  for (uint64_t i = 0; i < blocks; ++i) {
    const uint64_t at = settings.reversed ? blocks - 1 - i : i;
    blockIdx = dim3(at % grid.x, at / grid.x, 0);
    started = finished = 0;
    Suspend();
  }
}

/// Whether a word inside a struct is a pointer. Small numbers could be either
/// that or an integer, and are let pass.
bool LooksLikeHostPointer(uint64_t word) {
  unsigned char resident;
  return word >> 40 && !(word >> 48) &&
         mincore(reinterpret_cast<void*>(word - word % getpagesize()), 1,
                 &resident) == 0;
}

}  // namespace

const uint64_t* MeetBlock(uint64_t value) {
  return Meet(block_meeting, blockDim.x, value);
}

const uint64_t* MeetWarp(unsigned mask, uint64_t value) {
  if (~mask) Fault("only whole warps can exchange values");
  return Meet(warp_meetings[threadIdx.x / kWarp], kWarp, value);
}

cudaError_t Launch(const cudaLaunchConfig_t& config, Thread thread,
                   std::initializer_list<Argument> arguments) {
  const std::lock_guard lock(mutex);
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.z != 1 || block.y != 1 || block.z != 1) {
    Fault("only grids of two axes and blocks of one are simulated");
  }
  if (!grid.x || grid.x >> 31 || !grid.y || grid.y >> 16 || !block.x ||
      block.x > kMostThreads) {
    return Refuse(cudaErrorInvalidConfiguration);
  }
  Task task{"a kernel"};
  std::vector<uint64_t> words;
  std::vector<size_t> starts, pointers;
  for (const Argument& argument : arguments) {
    const size_t start = starts.emplace_back(words.size());
    words.resize(start + (argument.size + 7) / 8);
    std::memcpy(&words[start], argument.bytes, argument.size);
    for (size_t i = start; start && i < words.size(); ++i) {
      const void* pointer = Bits<const void*>(words[i]);
      if (argument.points_at || IsDeviceAddress(pointer) || IsPinned(pointer) ||
          LooksLikeHostPointer(words[i])) {
        task.operands.push_back({pointer, 0, max(argument.points_at, 1u)});
        pointers.push_back(i);
      }
    }
  }
  if (8 * (words.size() - 1) > 4096) Fault("a kernel's arguments exceed 4 KB");
  task.run = [=](void* const* places) {
    std::vector<uint64_t> real = words;
    for (const size_t i : pointers) real[i] = Bits<uint64_t>(*places++);
    std::vector<void*> addresses;
    for (const size_t start : starts) addresses.push_back(&real[start]);
    kernel_thread = thread;
    kernel_arguments = addresses.data();
    RunGrid(grid, block);
  };
  Submit(config.stream, std::move(task));
  return cudaSuccess;
}

}  // namespace simulated
