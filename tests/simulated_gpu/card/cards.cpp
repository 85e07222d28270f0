// The cards themselves: settings, counts, errors and handles.

#include <simulated_gpu.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>
#include <sstream>

#include "card.hpp"

namespace simulated {

Settings settings;
Counts counts;
thread_local double waits;
std::mutex mutex;

namespace {

thread_local int current_card;
thread_local cudaError_t last_error;

// Never destroyed, since handles are also freed while the process ends.
auto& live_handles = *new std::set<const Handle*>;

double& Find(const std::map<std::string, double*>& table,
             const std::string& name) {
  if (!table.count(name)) Fault("there is nothing named '" + name + "'");
  return *table.at(name);
}

double& Setting(const std::string& name) {
  return Find({{"capacity", &settings.capacity},
               {"capability", &settings.capability},
               {"arithmetic", &settings.arithmetic},
               {"reversed", &settings.reversed},
               {"pools", &settings.pools},
               {"failed_capture", &settings.failed_capture},
               {"refused_passes", &settings.refused_passes},
               {"workspace", &settings.workspace},
               {"taken_card", &settings.taken_card},
               {"trace", &settings.trace},
               {"leak_check", &settings.leak_check}},
              name);
}

/// Made before libcaffe's statics, and so destroyed after them.
struct Process {
  Process() {
    const char* given = std::getenv("SIMULATED_GPU");
    std::istringstream words(given ? given : "");
    for (std::string word; words >> word;) {
      const size_t equals = word.find('=');
      Setting(word.substr(0, equals)) = std::stod(word.substr(equals + 1));
    }
  }

  ~Process() {
    if (!settings.leak_check) return;
    std::map<std::string, size_t> leaked;
    for (const Handle* handle : live_handles) ++leaked[handle->kind];
    if (LiveAllocations()) leaked["allocation"] = LiveAllocations();
    std::string list;
    for (const auto& [kind, count] : leaked) {
      list += " " + kind + " (" + std::to_string(count) + ")";
    }
    if (!list.empty()) Fault("never freed:" + list);
  }
} process;

bool IsCard(int card) { return card >= 0 && card < kCards; }

}  // namespace

void Fault(const std::string& what) {
  std::fprintf(stderr, "Simulated GPU: %s\n", what.c_str());
  std::abort();
}

cudaError_t Refuse(cudaError_t error) { return last_error = error; }

int CurrentCard() {
  if (current_card == settings.taken_card) {
    Fault("a context was opened on a card that another process has taken");
  }
  return current_card;
}

Handle::Handle(const char* kind) : kind(kind) {
  live_handles.insert(this);
  ++counts.handles;
}

Handle::~Handle() {
  live_handles.erase(this);
  --counts.handles;
}

void RequireAlive(const void* handle) {
  if (!live_handles.count(static_cast<const Handle*>(handle))) {
    Fault("a handle was used that was never made, or has been destroyed");
  }
}

cudaStream_t Context::Use() const {
  if (card != CurrentCard()) {
    Fault(std::string("a ") + kind + " was used on another card than its own");
  }
  return stream;
}

}  // namespace simulated

using namespace simulated;

double simulated_gpu_set(const char* name, double value) {
  const std::lock_guard lock(mutex);
  return std::exchange(Setting(name), value);
}

double simulated_gpu_count(const char* name) {
  const std::lock_guard lock(mutex);
  double memory = MemoryInUse(current_card), allocations = LiveAllocations();
  return Find({{"launches", &counts.launches},
               {"replays", &counts.replays},
               {"waits", &waits},
               {"uploaded", &counts.uploaded},
               {"downloaded", &counts.downloaded},
               {"traffic", &counts.traffic},
               {"peak", &counts.peak},
               {"memory", &memory},
               {"allocations", &allocations},
               {"handles", &counts.handles}},
              name);
}

void simulated_gpu_reset_counts() {
  const std::lock_guard lock(mutex);
  counts = {};
  counts.handles = live_handles.size();
  counts.peak = std::max(MemoryInUse(0), MemoryInUse(1));
  waits = 0;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kCards;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* card) {
  *card = current_card;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
  if (!IsCard(card)) return Refuse(cudaErrorInvalidDevice);
  current_card = card;
  CurrentCard();  // Since CUDA 12, this call opens the context at once.
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int card) {
  if (!IsCard(card)) return Refuse(cudaErrorInvalidDevice);
  *properties = {"Simulated GPU", size_t(settings.capacity)};
  properties->major = settings.capability;
  properties->unifiedAddressing = true;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr what, int card) {
  if (!IsCard(card)) return Refuse(cudaErrorInvalidDevice);
  *value = what == cudaDevAttrMemoryPoolsSupported ? settings.pools
                                                   : settings.capability;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid launch";
    case cudaErrorInvalidDevice:
      return "no such device";
    case cudaErrorInvalidResourceHandle:
      return "invalid handle";
    case cudaErrorNotSupported:
      return "not supported";
    case cudaErrorStreamCaptureInvalidated:
      return "the capture failed";
  }
  return "unknown error";
}
