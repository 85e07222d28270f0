#ifndef CAFFE_SYSTEM_LATE_RESULTS_HPP_
#define CAFFE_SYSTEM_LATE_RESULTS_HPP_

#include <cstddef>
#include <functional>
#include <unordered_set>
#include <vector>

namespace caffe {

class SyncedMemory;
struct Step;

/**
 * @brief Lets a training step wait for the card once.
 *
 * A layer that needs numbers from the card, such as its loss, says what to do
 * with them. While a step has a LateResults, that is put off until Finish, and
 * the host goes on queueing work. It is safe because nothing is committed
 * before then. Whoever touches a blob that such a result will fill makes the
 * host wait there, and so never finds it stale.
 */
class LateResults {
 public:
  using Memories = std::vector<const SyncedMemory*>;

  /// For this thread, and the layers of the net with this step. On the CPU it
  /// puts nothing off.
  explicit LateResults(const Step& step);
  ~LateResults();
  LateResults(const LateResults&) = delete;

  /// Calls use(a host copy of these values of the current device), now or
  /// later. `use` may throw, and may write to the memories in `fills`.
  template <typename T, typename Use>
  static void Read(const Step& step, const T* values, size_t count, Use use,
                   const Memories& fills = {}) {
    ReadBytes(
        step, values, count * sizeof(T),
        [use](const void* copy) { use(static_cast<const T*>(copy)); }, fills);
  }

  static bool PutsOff(const Step& step);

  /// If a late result will fill this top, arranges for weigh() to be added to
  /// `loss` then, and returns true.
  static bool AddLoss(const SyncedMemory* top, std::function<double()> weigh);

  /// Waits for the card, and uses the results in the order of their reading.
  /// Nothing is put off afterwards.
  void Finish();

  // For SyncedMemory.

  static void BeforeAccess(const SyncedMemory* memory, bool writes_on_host);
  /// Whether the host's values may go to the card with no wait. If so, the next
  /// write to them on the host waits instead.
  static bool MayUploadLate(const SyncedMemory* memory);

  /// Where the losses that were put off are added up. Null for none.
  double* loss = nullptr;

 private:
  static void ReadBytes(const Step& step, const void* values, size_t size,
                        std::function<void(const void*)> use,
                        const Memories& fills);
  void Deliver();

  const Step* step_;
  std::vector<std::function<void()>> uses_;
  std::unordered_set<const SyncedMemory*> unfilled_, uploading_;
  size_t room_used_ = 0;
};

}  // namespace caffe

#endif  // CAFFE_SYSTEM_LATE_RESULTS_HPP_
