// What the kernels ask of the compilers.

#ifndef KERNELS_COMPILER_HPP_
#define KERNELS_COMPILER_HPP_

// For a function that both the CPU's and the GPU's kernels call.
#ifdef __CUDACC__
#define KERNELS_HOST_DEVICE __host__ __device__ inline
#else
#define KERNELS_HOST_DEVICE inline
#endif

// Compiles a function for AVX-512, for AVX2 with FMA and for any x86-64. The
// loader picks one, so a build runs at full speed on another machine. The
// function is local to its file: GCC 14 crashes on clones of a shared template.
#if defined(__x86_64__) && __GNUC__ >= 12
#define KERNELS_SIMD_CLONES \
  static __attribute__((    \
      target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define KERNELS_SIMD_CLONES static
#endif

// A helper must be inlined to get the instructions of the clone that calls it.
#define KERNELS_INLINED __attribute__((always_inline))  // For a lambda.
#define KERNELS_INLINE inline KERNELS_INLINED

#endif  // KERNELS_COMPILER_HPP_
