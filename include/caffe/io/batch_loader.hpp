#ifndef CAFFE_IO_BATCH_LOADER_HPP_
#define CAFFE_IO_BATCH_LOADER_HPP_

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "caffe/syncedmem.hpp"
#include "caffe/system/forked_child.hpp"

namespace caffe {

/// A batch's rows are places `first` onward in the stream that `seed` draws.
/// The same rank's next batch is `stride` places later.
struct Draw {
  uint64_t seed, first, stride;

  bool operator==(const Draw& other) const {
    return seed == other.seed && first == other.first && stride == other.stride;
  }
};

/// Fills the batch that is asked for on worker threads, and goes on to the ones
/// that usually follow. Any other may be asked for, at the cost of a wait.
class BatchLoader {
 public:
  /// Writes rows [begin, end) of a batch into its buffer, or throws.
  using Fill =
      std::function<void(const Draw&, int begin, int end, void* buffer)>;

  BatchLoader(int rows, size_t bytes, int threads, Fill fill);
  ~BatchLoader();

  /// The buffer lasts until the next call, and until the GPU work that was
  /// queued before that call is done.
  const void* Get(const Draw& draw);

  const MadeHere made_here{};

 private:
  struct Slot {
    explicit Slot(size_t bytes) : memory(bytes) {}
    SyncedMemory memory;
    void* buffer = memory.mutable_cpu_data();
    GpuMark last_use;
    Draw draw{};
    int claimed = 0, filled = 0;  // Rows.
    int failed_row = 0;
    std::exception_ptr error;
  };

  void Queue(std::unique_ptr<Slot> slot, const Draw& draw);
  void Work();
  void Stop();

  const int rows_, chunk_;
  const Fill fill_;
  std::mutex mutex_;
  std::condition_variable queued_, progressed_;
  std::deque<std::unique_ptr<Slot>> ahead_;
  std::unique_ptr<Slot> lent_;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace caffe

#endif  // CAFFE_IO_BATCH_LOADER_HPP_
