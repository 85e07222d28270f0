#ifndef CAFFE_ENGINES_WAITS_HPP_
#define CAFFE_ENGINES_WAITS_HPP_

/// Null unless the runtime is LLVM's OpenMP, which conda puts in place of
/// GNU's.
extern "C" [[gnu::weak]] void kmp_set_defaults(const char*);

namespace caffe::engines {

/// For the first line of a program. OpenMP's idle threads spin for milliseconds
/// unless the environment says otherwise as it loads, which is before main. So
/// this starts the program again with that setting, unless the user has one.
void RestartWithShortWaits(char** argv);

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_WAITS_HPP_
