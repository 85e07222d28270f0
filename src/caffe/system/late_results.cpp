#include "caffe/system/late_results.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "caffe/syncedmem.hpp"

namespace caffe {
namespace {

thread_local LateResults* open_results;

/// Pinned memory for the copies, which the card can then write in its own time.
thread_local std::optional<SyncedMemory> room_for_results;

}  // namespace

LateResults::LateResults(const Step& step) : step_(&step) {
  if (Caffe::mode() != Caffe::GPU) return;
  if (open_results) return;  // A Python layer is stepping another solver.
  open_results = this;
}

LateResults::~LateResults() {
  if (open_results != this) return;
  open_results = nullptr;
#ifndef CPU_ONLY
  // The step has failed. Its copies must still end before the host goes on.
  if (cudaStreamSynchronize(nullptr) != cudaSuccess) ClearGpuError();
#endif
}

bool LateResults::PutsOff(const Step& step) {
  return open_results && open_results->step_ == &step;
}

void LateResults::ReadBytes(const Step& step, const void* values, size_t size,
                            std::function<void(const void*)> use,
                            const Memories& fills) {
  if (Caffe::mode() == Caffe::CPU) return use(values);
#ifndef CPU_ONLY
  if (!PutsOff(step)) {
    std::vector<char> copy(size);
    CUDA_CHECK(cudaMemcpy(copy.data(), values, size, cudaMemcpyDeviceToHost));
    return use(copy.data());
  }
  LateResults& late = *open_results;
  const size_t whole = (size / 16 + 1) * 16, needed = late.room_used_ + whole;
  if (!room_for_results || room_for_results->size() < needed) {
    if (late.room_used_) late.Deliver();
    room_for_results.emplace(std::max<size_t>(2 * needed, 256 << 10));
  }
  void* copy = static_cast<char*>(room_for_results->mutable_cpu_data()) +
               late.room_used_;
  late.room_used_ += whole;
  CUDA_CHECK(cudaMemcpyAsync(copy, values, size, cudaMemcpyDeviceToHost));
  late.uses_.push_back([use = std::move(use), copy] { use(copy); });
  late.unfilled_.insert(fills.begin(), fills.end());
#endif
}

bool LateResults::AddLoss(const SyncedMemory* top,
                          std::function<double()> weigh) {
  if (!open_results || !open_results->unfilled_.count(top)) return false;
  if (double* loss = open_results->loss) {
    open_results->uses_.push_back([loss, weigh] { *loss += weigh(); });
  }
  return true;
}

void LateResults::Deliver() {
#ifndef CPU_ONLY
  CUDA_CHECK(cudaStreamSynchronize(nullptr));
#endif
  unfilled_.clear();
  uploading_.clear();
  room_used_ = 0;
  for (const auto& use : std::exchange(uses_, {})) use();
}

void LateResults::Finish() {
  if (open_results != this) return;
  Deliver();
  open_results = nullptr;
}

void LateResults::BeforeAccess(const SyncedMemory* memory,
                               bool writes_on_host) {
  LateResults* late = open_results;
  if (late && (late->unfilled_.count(memory) ||
               (writes_on_host && late->uploading_.count(memory)))) {
    late->Deliver();
  }
}

bool LateResults::MayUploadLate(const SyncedMemory* memory) {
  if (open_results) open_results->uploading_.insert(memory);
  return open_results;
}

}  // namespace caffe
