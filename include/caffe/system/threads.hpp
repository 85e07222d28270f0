#ifndef CAFFE_SYSTEM_THREADS_HPP_
#define CAFFE_SYSTEM_THREADS_HPP_

/// Null unless the runtime is LLVM's OpenMP, which conda puts in place of
/// GNU's.
extern "C" [[gnu::weak]] void kmp_set_defaults(const char*);

namespace caffe {

/// For the first line of a program. OpenMP's idle threads spin for milliseconds
/// unless the environment says otherwise as it loads, which is before main. So
/// this starts the program again with that setting, unless the user has one.
void RestartWithShortWaits(char** argv);

}  // namespace caffe

#endif  // CAFFE_SYSTEM_THREADS_HPP_
