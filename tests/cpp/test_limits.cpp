// A container's limits, from files as the kernel writes them.

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <string>

#include "caffe/system/limits.hpp"

namespace caffe {
namespace {

class Limits : public testing::Test {
 protected:
  void SetUp() override {
    Write("proc/meminfo",
          "MemTotal: 99 kB\nMemAvailable: 64 kB\nSwapFree: 32 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  const std::filesystem::path root_ =
      testing::TempDir() + "limits" + std::to_string(getpid());
};

TEST_F(Limits, OfControlGroupsVersion2) {
  Write("proc/self/cgroup", "0::/jobs/mine\n");
  Write("sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/jobs/mine/memory.max", "max\n");
  EXPECT_EQ(CpuQuota(root_), HUGE_VAL);
  EXPECT_EQ(FreeHostMemory(root_), 96 * 1024);

  Write("sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  Write("sys/fs/cgroup/jobs/memory.max", "5000\n");
  Write("sys/fs/cgroup/jobs/memory.stat", "anon 1000\nfile 3000\n");
  Write("sys/fs/cgroup/jobs/memory.swap.max", "0\n");
  EXPECT_EQ(CpuQuota(root_), 2.5);
  EXPECT_EQ(FreeHostMemory(root_), 4000);

  Write("sys/fs/cgroup/jobs/memory.swap.max", "700\n");
  Write("sys/fs/cgroup/jobs/memory.swap.current", "200\n");
  EXPECT_EQ(FreeHostMemory(root_), 4500);
}

TEST_F(Limits, OfControlGroupsVersion1InDocker) {
  // The container sees its own group at the top of the mount.
  Write("proc/self/cgroup",
        "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(CpuQuota(root_), HUGE_VAL);
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(CpuQuota(root_), 4);

  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  Write("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "6000\n");
  Write("sys/fs/cgroup/memory/memory.stat", "total_rss 1000\ntotal_swap 300\n");
  EXPECT_EQ(FreeHostMemory(root_), 4700);
}

}  // namespace
}  // namespace caffe
