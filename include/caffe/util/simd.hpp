#ifndef CAFFE_UTIL_SIMD_HPP_
#define CAFFE_UTIL_SIMD_HPP_

// Compiles a function for AVX-512, for AVX2 with FMA and for any x86-64. The
// loader picks one, so a build runs at full speed on another machine. The
// function is local to its file: GCC 14 crashes on clones of a shared template.
#if defined(__x86_64__) && __GNUC__ >= 12
#define CAFFE_SIMD_CLONES \
  static __attribute__((  \
      target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define CAFFE_SIMD_CLONES static
#endif

#endif  // CAFFE_UTIL_SIMD_HPP_
