#include "caffe/system/forked_child.hpp"

#include <omp.h>
#include <pthread.h>

#include "caffe/system/threads.hpp"

namespace caffe {

static int forks_behind = 0;

// libgomp would wait in the child for the parent's threads. So the thread that
// forks ends its team first, and each side starts a new one when it needs it.
// LLVM's OpenMP sees to a fork itself, and has begun to by now.
static void EndTeam() {
  if (!kmp_set_defaults) omp_pause_resource_all(omp_pause_soft);
}

[[maybe_unused]] static const int kForkHandlers =
    pthread_atfork(EndTeam, nullptr, [] { ++forks_behind; });

int MadeHere::Forks() { return forks_behind; }

}  // namespace caffe
