// What Linux lets this process use, inside a container or a scheduler's job
// too.

#ifndef CAFFE_SYSTEM_LIMITS_HPP_
#define CAFFE_SYSTEM_LIMITS_HPP_

#include <filesystem>

namespace caffe {

// `root` holds /proc and /sys. Both give infinity where there is no limit.

/// The CPU quota, in cores.
double CpuQuota(const std::filesystem::path& root = "/");

/// The bytes of memory and swap that may still be taken.
double FreeHostMemory(const std::filesystem::path& root = "/");

}  // namespace caffe

#endif  // CAFFE_SYSTEM_LIMITS_HPP_
