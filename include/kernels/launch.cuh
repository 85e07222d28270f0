#ifndef KERNELS_LAUNCH_CUH_
#define KERNELS_LAUNCH_CUH_

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace kernels::cuda {

inline void Check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next kernel would be blamed.
  throw std::runtime_error(std::string("On the GPU: ") +
                           cudaGetErrorString(status));
}

template <typename... Parameters, typename... Arguments>
void LaunchOn(cudaStream_t stream, void (*kernel)(Parameters...), dim3 blocks,
              int threads, Arguments... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = blocks;
  config.blockDim = threads;
  config.stream = stream;
  Check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), dim3 blocks, int threads,
            Arguments... arguments) {
  LaunchOn(nullptr, kernel, blocks, threads, arguments...);
}

}  // namespace kernels::cuda

#endif  // KERNELS_LAUNCH_CUH_
