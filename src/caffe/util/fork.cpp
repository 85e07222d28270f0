#include "caffe/util/fork.hpp"

#include <omp.h>
#include <pthread.h>

namespace caffe {

static int forks_behind = 0;

// libgomp would wait in the child for the parent's threads. So the thread that
// forks ends its team first, and each side starts a new one when it needs it.
[[maybe_unused]] static const int kForkHandlers =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr,
                   [] { ++forks_behind; });

int MadeHere::Forks() { return forks_behind; }

}  // namespace caffe
