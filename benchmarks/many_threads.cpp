// Preloaded by many_threads.py. It stands in for GNU OpenMP's entry point, and
// adds up what a pass would take if every thread had a core of its own.

#include <dlfcn.h>
#include <omp.h>
#include <time.h>

#include <algorithm>
#include <vector>

namespace {

double ThreadSeconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

struct Region {
  void (*body)(void*);
  void* data;
  std::vector<double> seconds;
};

void RunTimed(void* pointer) {
  Region& region = *static_cast<Region*>(pointer);
  const double start = ThreadSeconds();
  region.body(region.data);
  region.seconds[omp_get_thread_num()] = ThreadSeconds() - start;
}

double inside, longest, regions;

}  // namespace

extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads,
                              unsigned flags) {
  static const auto real = reinterpret_cast<decltype(&GOMP_parallel)>(
      dlsym(RTLD_NEXT, "GOMP_parallel"));
  if (omp_get_level() > 0) return real(body, data, threads, flags);
  const double start = ThreadSeconds();
  Region region{
      body, data,
      std::vector<double>(std::max<int>(threads, omp_get_max_threads()))};
  real(RunTimed, &region, threads, flags);
  longest += *std::max_element(region.seconds.begin(), region.seconds.end());
  regions += 1;
  inside += ThreadSeconds() - start;
}

/// So far: the serial seconds, the longest threads' seconds, and the regions.
extern "C" void ReadTotals(double* totals) {
  totals[0] = ThreadSeconds() - inside;
  totals[1] = longest;
  totals[2] = regions;
}
