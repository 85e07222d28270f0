#include "caffe/system/memory_limit.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <optional>
#include <set>

#include "caffe/net.hpp"

namespace caffe {
namespace {

// A look at what is free takes as long as filling a megabyte.
constexpr size_t kBytesWorthALook = 32 << 20;

/// The number after `key` in one of the kernel's tables, or its first number.
std::optional<double> KernelFigure(const std::filesystem::path& table,
                                   const string& key = "") {
  std::ifstream file(table);
  for (string word; word != key && file >> word;) {
  }
  double figure;
  return file >> figure ? std::optional(figure) : std::nullopt;
}

/// What a container or a job scheduler leaves. Cached files do not count as
/// used, since the kernel drops them before it kills.
double FreeInControlGroups() {
  double least = HUGE_VAL;
  std::ifstream groups("/proc/self/cgroup");
  for (string line; std::getline(groups, line);) {
    const bool unified = line.rfind("0::", 0) == 0;
    if (!unified && line.find(":memory:") == string::npos) continue;
    const string root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    for (std::filesystem::path group = root + line.substr(line.find('/'));
         group.string().size() >= root.size(); group = group.parent_path()) {
      const auto limit = KernelFigure(
          group / (unified ? "memory.max" : "memory.limit_in_bytes"));
      const auto used =
          KernelFigure(group / "memory.stat", unified ? "anon" : "total_rss");
      if (limit) least = std::min(least, *limit - used.value_or(0));
    }
  }
  return least;
}

double FreeOnHost() {
  const auto bytes = [](const char* table, const char* key, double otherwise) {
    return 1024 * KernelFigure(table, key).value_or(otherwise);
  };
  const double memory = std::min(
      bytes("/proc/meminfo", "MemAvailable:", HUGE_VAL), FreeInControlGroups());
  rlimit addresses;
  getrlimit(RLIMIT_AS, &addresses);
  return std::min(
      memory + bytes("/proc/meminfo", "SwapFree:", 0),
      addresses.rlim_cur - bytes("/proc/self/status", "VmSize:", 0));
}

void RefuseIfShort(size_t bytes, bool on_gpu) {
  size_t on_card = 0;
#ifndef CPU_ONLY
  size_t total;
  if (on_gpu) CUDA_CHECK(cudaMemGetInfo(&on_card, &total));
#endif
  const double free = on_gpu ? on_card : std::max(FreeOnHost(), 0.);
  REFUSE_IF(bytes > free) << std::fixed << std::setprecision(2)
                          << "The net needs at least " << bytes / 1e9
                          << " GB more " << (on_gpu ? "GPU " : "")
                          << "memory, and " << free / 1e9 << " GB is free. Use "
                          << "a smaller batch (with iter_size), input or net.";
}

}  // namespace

void RequireMemory(size_t bytes, bool on_gpu) {
  if (bytes >= kBytesWorthALook) RefuseIfShort(bytes, on_gpu);
}

void ClaimMemory(size_t bytes, bool on_gpu) {
  static std::atomic<size_t> unchecked[2];
  if ((unchecked[on_gpu] += bytes) < kBytesWorthALook) return;
  unchecked[on_gpu] = 0;
  RefuseIfShort(std::max(bytes, kBytesWorthALook), on_gpu);
}

template <typename Dtype>
void CheckPassFits(Net<Dtype>& net, int start, int end) {
  // A script may have enlarged an input without telling the layers.
  const auto is_large = [](const Blob<Dtype>* input) {
    return input->count() * sizeof(Dtype) >= kBytesWorthALook / 4;
  };
  if (start == 0 && std::any_of(net.input_blobs().begin(),
                                net.input_blobs().end(), is_large)) {
    try {
      net.Reshape();
    } catch (const Error&) {
      // Shapes may depend on the data. The pass reports what is really wrong.
    }
  }
  const bool training = net.step().solver && net.phase() == TRAIN;
  std::set<const SyncedMemory*> counted;
  size_t bytes = 0;
  const auto count = [&](const shared_ptr<SyncedMemory>& memory) {
    if (memory->head() == SyncedMemory::UNINITIALIZED &&
        counted.insert(memory.get()).second) {
      bytes += memory->size();
    }
  };
  for (int i = start; i <= end; ++i) {
    // These show their bottom's or their prefetched memory.
    const string type = net.layers()[i]->type();
    if (type == "Split" || type == "Flatten" || net.bottom_vecs()[i].empty()) {
      continue;
    }
    for (const Blob<Dtype>* top : net.top_vecs()[i]) {
      if (top->count() == 0) continue;
      count(top->data());
      if (training && net.layer_need_backward()[i]) count(top->diff());
    }
  }
  RequireMemory(bytes, Caffe::mode() == Caffe::GPU);
}

template <typename Dtype>
void CheckUpdateFits(const vector<Blob<Dtype>*>& parameters) {
  size_t values = 0;
  for (const Blob<Dtype>* blob : parameters) values += blob->count();
  RequireMemory(2 * values * sizeof(Dtype), Caffe::mode() == Caffe::GPU);
}

template void CheckPassFits(Net<float>&, int, int);
template void CheckPassFits(Net<double>&, int, int);
template void CheckUpdateFits(const vector<Blob<float>*>&);
template void CheckUpdateFits(const vector<Blob<double>*>&);

}  // namespace caffe
