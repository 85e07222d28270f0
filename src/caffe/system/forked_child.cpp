#include "caffe/system/forked_child.hpp"

#include <pthread.h>

namespace caffe {

static int forks_behind = 0;

[[maybe_unused]] static const int kForkHandlers =
    pthread_atfork(nullptr, nullptr, [] { ++forks_behind; });

int MadeHere::Forks() { return forks_behind; }

}  // namespace caffe
