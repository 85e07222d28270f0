#ifdef __x86_64__

#include <immintrin.h>

#include "caffe/engine/cpu/vector_kernels.hpp"

// After the headers, whose inline functions the rest of the library shares.
#pragma GCC target("avx2,fma")

namespace caffe::engine {
namespace {

using Vector = float __attribute__((vector_size(32)));
constexpr int kAcross = 2;
constexpr bool kBfloats = false;

__m256i First(int count) {
  return __m256i(__v8si{0, 1, 2, 3, 4, 5, 6, 7} < count);
}

Vector Read(const float* from, int count) {
  return count == 8 ? _mm256_loadu_ps(from)
                    : _mm256_maskload_ps(from, First(count));
}

void Write(Vector values, float* to, int count) {
  count == 8 ? _mm256_storeu_ps(to, values)
             : _mm256_maskstore_ps(to, First(count), values);
}

}  // namespace
}  // namespace caffe::engine

#define CAFFE_VECTOR_KERNELS kAvx2Kernels
#include "kernels.hpp"

#endif
