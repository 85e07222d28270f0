#ifndef CAFFE_SYSTEM_GPU_HPP_
#define CAFFE_SYSTEM_GPU_HPP_

struct CUevent_st;

namespace caffe {

/// Cards that this build can use: none in a CPU build or without a driver.
int GpuCount();

/// Throws, with the remedy, unless that card can be used.
void RequireGpu(int device_id);

/// Empties CUDA's last-error slot, where a failure that was caught would stay
/// to be blamed on the next kernel.
void ClearGpuError();

/// A place in the queue of the default stream. It makes no CUDA call unless it
/// is marked in GPU mode, so it may be made, used and freed in any mode.
class GpuMark {
 public:
  GpuMark() = default;
  GpuMark(const GpuMark&) = delete;
  ~GpuMark() { Reset(); }

  /// Marks the end of the work that is queued so far.
  void Set();
  bool is_set() const { return event_; }
  /// Waits, on any thread, until the marked work is done.
  void Wait() const;
  /// For a thread that has chosen no card, and would open a context on card 0.
  void JoinCardAndWait() const;
  /// Both must be set.
  float MillisecondsSince(const GpuMark& start) const;

 private:
  void Reset();

  CUevent_st* event_ = nullptr;
  int device_ = -1;
};

}  // namespace caffe

#endif  // CAFFE_SYSTEM_GPU_HPP_
