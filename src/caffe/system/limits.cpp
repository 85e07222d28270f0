#include "caffe/system/limits.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

namespace caffe {
namespace {

using Path = std::filesystem::path;

/// The number after `key` in one of the kernel's tables, or its first number.
std::optional<double> Figure(const Path& table, const std::string& key = "") {
  std::ifstream file(table);
  for (std::string word; word != key && file >> word;) {
  }
  double figure;
  return file >> figure ? std::optional(figure) : std::nullopt;
}

/// The folders of this process's control groups and of all above them, in both
/// versions of the interface. The versions' files have different names.
std::vector<Path> Groups(const Path& root, const std::string& controller) {
  std::vector<Path> groups;
  std::ifstream table(root / "proc/self/cgroup");
  for (std::string id, controllers, name;
       std::getline(table, id, ':') && std::getline(table, controllers, ':') &&
       std::getline(table, name);) {
    Path group = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == name.npos)
        continue;
      group /= controller;
    }
    groups.push_back(group);
    for (const Path& part : Path(name).relative_path())
      groups.push_back(group /= part);
  }
  return groups;
}

}  // namespace

double CpuQuota(const Path& root) {
  double least = HUGE_VAL;
  for (const Path& group : Groups(root, "cpu")) {
    // No limit is written as "max" in version 2, and as -1 in version 1.
    double quota = Figure(group / "cpu.cfs_quota_us").value_or(0);
    double period = Figure(group / "cpu.cfs_period_us").value_or(0);
    std::ifstream(group / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) least = std::min(least, quota / period);
  }
  return least;
}

double FreeHostMemory(const Path& root) {
  const Path host = root / "proc/meminfo";
  double memory = 1024 * Figure(host, "MemAvailable:").value_or(HUGE_VAL);
  double swap = 1024 * Figure(host, "SwapFree:").value_or(0);
  rlimit addresses;
  getrlimit(RLIMIT_AS, &addresses);
  double both = addresses.rlim_cur -
                1024 * Figure(root / "proc/self/status", "VmSize:").value_or(0);
  for (const Path& group : Groups(root, "memory")) {
    const auto left = [&](const char* limit, std::optional<double> used) {
      return Figure(group / limit).value_or(HUGE_VAL) - used.value_or(0);
    };
    // Cached files do not count as used: the kernel drops them before it kills.
    const Path usage = group / "memory.stat";
    memory =
        std::min({memory, left("memory.max", Figure(usage, "anon")),
                  left("memory.limit_in_bytes", Figure(usage, "total_rss"))});
    swap = std::min(
        swap, left("memory.swap.max", Figure(group / "memory.swap.current")));
    both = std::min(
        both, left("memory.memsw.limit_in_bytes", Figure(usage, "total_rss")) -
                  Figure(usage, "total_swap").value_or(0));
  }
  return std::max(std::min(memory + swap, both), 0.);
}

}  // namespace caffe
