#ifdef __x86_64__

#include <immintrin.h>

#include "caffe/engine/cpu/vector_kernels.hpp"

// After the headers, whose inline functions the rest of the library shares.
// Only the kernels on bfloats use the last extension.
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,bmi2,avx512bf16")

namespace caffe::engine {
namespace {

using Vector = float __attribute__((vector_size(64)));
constexpr int kAcross = 4;
constexpr bool kBfloats = true;

__mmask16 First(int count) { return _bzhi_u32(0xffff, count); }

Vector Read(const float* from, int count) {
  return _mm512_maskz_loadu_ps(First(count), from);
}

Vector Read(const Bfloat* from, int count) {
  const __m256i halves = _mm256_maskz_loadu_epi16(First(count), from);
  return Vector(__v16su(_mm512_maskz_cvtepu16_epi32(0xffff, halves)) << 16);
}

void Write(Vector values, float* to, int count) {
  _mm512_mask_storeu_ps(to, First(count), values);
}

void Write(Vector values, Bfloat* to, int count) {
  _mm256_mask_storeu_epi16(to, First(count),
                           __m256i(_mm512_cvtneps_pbh(values)));
}

/// Words of two bfloats.
Vector Paired(Vector even, Vector odd) {
  constexpr __v32hi kOrder = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                              21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                              11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return Vector(
      __builtin_shuffle(__v32hi(_mm512_cvtne2ps_pbh(odd, even)), kOrder));
}

Vector AddProducts(Vector sum, Vector a, Vector b, Bfloat) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

}  // namespace
}  // namespace caffe::engine

#define CAFFE_VECTOR_KERNELS kAvx512Kernels
#include "kernels.hpp"

#endif
