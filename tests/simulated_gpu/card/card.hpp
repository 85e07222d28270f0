// The simulated card's own state, on which the stand-ins for NVIDIA's libraries
// are written. docs/gpu.md lists its rules.
//
// A call that a real library would refuse returns its error. Behaviour that
// NVIDIA leaves undefined is a Fault, which ends the process.

#ifndef SIMULATED_GPU_CARD_HPP_
#define SIMULATED_GPU_CARD_HPP_

#include <cuda_runtime.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace simulated {

constexpr int kCards = 2;

/// Set by simulated_gpu_set, or by SIMULATED_GPU="pools=0 capacity=2e9".
struct Settings {
  double capacity = 6e9;      ///< Each card's memory, in bytes.
  double capability = 9;      ///< Its major compute capability.
  double arithmetic = 1;      ///< With 0, work is only counted, and reads 0.
  double reversed = 1;        ///< Blocks and threads run from last to first.
  double pools = 1;           ///< With 0, cudaMallocAsync is not supported.
  double failed_capture = 0;  ///< 1: on ending it. 2: on instantiating it.
  double refused_passes = 0;  ///< Sum of 1 (forward), 2 (data), 4 (filter).
  double workspace = 1;       ///< With 0, cuDNN asks for none.
  double taken_card = -1;     ///< Another process has this one to itself.
  double trace = 0;           ///< Count the traffic of the losses' kernels.
  double leak_check = 0;      ///< Fault at exit if anything is still alive.
};

struct Counts {
  double launches = 0;  ///< Kernels, library calls, copies and graphs.
  double replays = 0;   ///< Those that were graphs.
  double uploaded = 0, downloaded = 0;  ///< Bytes to and from the host.
  double traffic = 0;  ///< Bytes of device memory read and written.
  double peak = 0;     ///< Bytes in use on the fuller card.
  double handles = 0;  ///< Alive now: streams, events, descriptors and so on.
};

extern Settings settings;
extern Counts counts;
/// How often this thread has blocked on unfinished work.
extern thread_local double waits;
/// For all but this thread's card and its last error.
extern std::mutex mutex;

[[noreturn]] void Fault(const std::string& what);
/// Leaves the error for cudaGetLastError too.
cudaError_t Refuse(cudaError_t error);

/// This thread's card. Like any call that needs a context, it opens one there.
int CurrentCard();

/// Anything that is created and destroyed by a pair of calls.
struct Handle {
  explicit Handle(const char* kind);
  virtual ~Handle();
  const char* kind;
};

void RequireAlive(const void* handle);

template <typename T>
T& Alive(T* handle) {
  RequireAlive(handle);
  return *handle;
}

template <typename Status, typename T>
Status Create(T** handle) {
  const std::lock_guard lock(mutex);
  *handle = new T;
  return Status();
}

template <typename Status, typename T>
Status Destroy(T* handle) {
  const std::lock_guard lock(mutex);
  delete &Alive(handle);
  return Status();
}

/// A library's handle, which belongs to the card that was current at its birth.
struct Context : Handle {
  using Handle::Handle;
  /// Its stream, after checking that it is used on its own card.
  cudaStream_t Use() const;

  const int card = CurrentCard();
  cudaStream_t stream = nullptr;
};

// Memory.

constexpr int kHost = -1;

/// A block of device memory, or of pinned host memory.
class Allocation {
 public:
  Allocation(int card, size_t size, bool pooled);
  ~Allocation();
  /// Where the values really are. A device address itself points nowhere.
  char* values();

  const int card;
  const size_t size;
  const bool pooled;
  bool released = false;  ///< A stream has reached its cudaFreeAsync.

 private:
  char* guarded_ = nullptr;
};

/// An array that a piece of work uses. A kernel's has no known size.
struct Operand {
  const void* pointer;
  size_t size, alignment;
};

template <typename T>
Operand Array(const T* values, size_t count) {
  return {values, count * sizeof(T), alignof(T)};
}

/// An operand that was found in live memory, which it keeps in being.
struct Located {
  std::shared_ptr<Allocation> allocation;
  size_t offset;
};

/// Whether the address is one that cudaMalloc has given out, even if freed.
bool IsDeviceAddress(const void* pointer);
bool IsPinned(const void* pointer);
Located Locate(const Operand& operand, const std::string& user);

size_t MemoryInUse(int card);
size_t LiveAllocations();
/// The pools give back what was freed. Every synchronization does that.
void TrimPools();

// Work.

struct Task {
  const char* name;
  std::vector<Operand> operands;
  /// Takes where each operand's values really are.
  std::function<void(void* const*)> run;
  bool crosses_cards = false;
};

struct Stream;

/// A place in a stream: after its first `position` pieces of work.
struct Mark {
  std::shared_ptr<Stream> stream;
  size_t position = 0;
};

/// Queues the task, or adds it to the stream's capture. It runs only when a
/// host thread waits for it, or for work that must come after it.
void Submit(cudaStream_t stream, Task task);

/// For work on several streams at once, which each of them waits for.
void SubmitJointly(const std::vector<std::pair<int, cudaStream_t>>& streams,
                   Task task);

/// Queues bookkeeping that is no launch, and cannot be captured.
void Note(cudaStream_t stream, const char* name, std::function<void()> run);

/// Blocks this thread until the stream's work is done.
void Wait(cudaStream_t stream, const char* name);

/// Counts the memory that traced kernels touch in these blocks during `run`.
void Trace(const std::vector<Located>& arrays,
           const std::function<void()>& run);

}  // namespace simulated

#endif  // SIMULATED_GPU_CARD_HPP_
