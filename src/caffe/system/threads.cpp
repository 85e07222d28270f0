#include "caffe/system/threads.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "caffe/system/limits.hpp"

/// Null unless the runtime is LLVM's OpenMP, which conda puts in place of
/// GNU's.
extern "C" [[gnu::weak]] void kmp_set_defaults(const char*);

namespace caffe {

int CpuCount() {
  static const double quota = std::ceil(CpuQuota());
  return std::min<double>(omp_get_num_procs(), quota);
}

void SettleThreads() {
  int threads = omp_get_max_threads();
  // Only the default gives way to the quota, not a number that someone chose.
  thread_local bool first = true;
  if (std::exchange(first, false) && !std::getenv("OMP_NUM_THREADS") &&
      threads == omp_get_num_procs()) {
    threads = CpuCount();
  }
  if (omp_in_parallel() || omp_get_max_active_levels() == 0) threads = 1;
  omp_set_dynamic(false);
  omp_set_num_threads(std::min(threads, omp_get_thread_limit()));
}

[[gnu::constructor]] static void SetUpThreads() {
  if (!kmp_set_defaults) {
    // libgomp would wait in a forked child for the parent's threads. So the
    // team ends before a fork, and each side starts a new one when it needs it.
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr,
                   nullptr);
  } else if (!std::getenv("KMP_BLOCKTIME") && !std::getenv("OMP_WAIT_POLICY")) {
    kmp_set_defaults("KMP_BLOCKTIME=50us");  // As python/pycaffe/_waits.py.
  }
  SettleThreads();
}

}  // namespace caffe
