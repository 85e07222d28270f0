#include "caffe/util/gpu.hpp"

#include "caffe/common.hpp"

namespace caffe {

int GpuCount() {
  int count = 0;
#ifndef CPU_ONLY
  if (cudaGetDeviceCount(&count) != cudaSuccess) return 0;
#endif
  return count;
}

void RequireGpu(int device_id) {
  const char* use_cpu =
      "To run on the CPU, write `solver_mode: CPU` in the solver file and "
      "leave out -gpu, --gpu and caffe.set_mode_gpu().";
#ifdef CPU_ONLY
  Failure().stream() << "A GPU was asked for, but this Caffe was built for the "
                     << "CPU only. " << use_cpu
                     << " To use a GPU, rebuild with CAFFE_GPU=ON.";
#else
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  REFUSE_IF(status != cudaSuccess)
      << "A GPU was asked for, but CUDA finds none ("
      << cudaGetErrorString(status) << "). Check nvidia-smi and "
      << "CUDA_VISIBLE_DEVICES. " << use_cpu;
  REFUSE_IF(device_id < 0 || device_id >= count)
      << "There is no GPU " << device_id << ". Use an ID from 0 to "
      << count - 1 << ".";
#endif
}

}  // namespace caffe
