#include "caffe/system/gpu.hpp"

#include "caffe/common.hpp"

namespace caffe {

int GpuCount() {
  int count = 0;
#ifndef CPU_ONLY
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    ClearGpuError();
    return 0;
  }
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

#ifdef CPU_ONLY

void ClearGpuError() {}
void GpuMark::Set() {}
void GpuMark::Wait() const {}
void GpuMark::JoinCardAndWait() const {}
float GpuMark::MillisecondsSince(const GpuMark&) const { return 0; }
void GpuMark::Reset() {}

#else

void ClearGpuError() { cudaGetLastError(); }

void GpuMark::Set() {
  if (Caffe::mode() != Caffe::GPU) return Reset();
  int device;
  CUDA_CHECK(cudaGetDevice(&device));
  if (device != device_) {
    Reset();
    CUDA_CHECK(cudaEventCreate(&event_));
    device_ = device;
  }
  CUDA_CHECK(cudaEventRecord(event_, nullptr));
}

void GpuMark::Wait() const {
  if (event_) CUDA_CHECK(cudaEventSynchronize(event_));
}

void GpuMark::JoinCardAndWait() const {
  if (event_) CUDA_CHECK(cudaSetDevice(device_));
  Wait();
}

float GpuMark::MillisecondsSince(const GpuMark& start) const {
  float milliseconds = 0;
  Wait();
  if (device_ == start.device_) {
    CUDA_CHECK(cudaEventElapsedTime(&milliseconds, start.event_, event_));
  }
  return milliseconds;
}

void GpuMark::Reset() {
  if (event_) cudaEventDestroy(event_);
  event_ = nullptr;
  device_ = -1;
}

#endif

}  // namespace caffe
