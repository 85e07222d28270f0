#include "caffe/system/threads.hpp"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

namespace caffe {
namespace {

/// LLVM's OpenMP can be told after it has loaded.
[[gnu::constructor]] void ShortenLlvmWaits() {
  if (kmp_set_defaults && !std::getenv("KMP_BLOCKTIME") &&
      !std::getenv("OMP_WAIT_POLICY")) {
    kmp_set_defaults("KMP_BLOCKTIME=50us");
  }
}

}  // namespace

void RestartWithShortWaits(char** argv) {
  if (std::getenv("GOMP_SPINCOUNT") || std::getenv("OMP_WAIT_POLICY")) return;
  // Some tens of microseconds: most gaps between kernels, and little to waste.
  setenv("GOMP_SPINCOUNT", "1500", 1);
  // By its own path, or the process would be listed as "exe".
  std::error_code unknown;
  execv(std::filesystem::read_symlink("/proc/self/exe", unknown).c_str(), argv);
  // If that failed, the program is only slower on a busy machine.
}

}  // namespace caffe
