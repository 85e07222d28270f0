// The part of cuRAND that Caffe calls, for the simulated card.

#ifndef SIMULATED_GPU_CURAND_H_
#define SIMULATED_GPU_CURAND_H_

#include <cuda_runtime.h>

enum curandStatus_t {
  CURAND_STATUS_SUCCESS,
  CURAND_STATUS_VERSION_MISMATCH,
  CURAND_STATUS_NOT_INITIALIZED,
  CURAND_STATUS_ALLOCATION_FAILED,
  CURAND_STATUS_TYPE_ERROR,
  CURAND_STATUS_OUT_OF_RANGE,
  CURAND_STATUS_LENGTH_NOT_MULTIPLE,
  CURAND_STATUS_DOUBLE_PRECISION_REQUIRED,
  CURAND_STATUS_LAUNCH_FAILURE,
  CURAND_STATUS_PREEXISTING_FAILURE,
  CURAND_STATUS_INITIALIZATION_FAILED,
  CURAND_STATUS_ARCH_MISMATCH,
  CURAND_STATUS_INTERNAL_ERROR,
};
enum curandRngType_t { CURAND_RNG_PSEUDO_DEFAULT };
using curandGenerator_t = struct curandGenerator_st*;

curandStatus_t curandCreateGenerator(curandGenerator_t*, curandRngType_t);
curandStatus_t curandDestroyGenerator(curandGenerator_t);
curandStatus_t curandSetPseudoRandomGeneratorSeed(curandGenerator_t,
                                                  unsigned long long seed);
curandStatus_t curandSetGeneratorOffset(curandGenerator_t,
                                        unsigned long long offset);
curandStatus_t curandGenerate(curandGenerator_t, unsigned* out, size_t n);
curandStatus_t curandGenerateUniform(curandGenerator_t, float* out, size_t n);
curandStatus_t curandGenerateUniformDouble(curandGenerator_t, double* out,
                                           size_t n);
curandStatus_t curandGenerateNormal(curandGenerator_t, float* out, size_t n,
                                    float mean, float deviation);
curandStatus_t curandGenerateNormalDouble(curandGenerator_t, double* out,
                                          size_t n, double mean,
                                          double deviation);

#endif  // SIMULATED_GPU_CURAND_H_
