#ifndef TESTS_CUDA_ON_CPU_CUDA_RUNTIME_H_
#define TESTS_CUDA_ON_CPU_CUDA_RUNTIME_H_

// Just enough of CUDA to run our kernels with no card. Blocks run one after
// another, and their threads take turns as coroutines. This checks indices,
// barriers and arithmetic; it says nothing of a real card's memory or speed.

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <vector>

#define __global__
#define __device__
#define __shared__ static

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;
using std::min;

namespace emulation {

/// A missing barrier shows as a result that depends on this.
inline bool backwards = false;

struct Meeting {
  std::vector<double> arriving, met;
  size_t arrived = 0, round = 0;
};
inline Meeting block, warps[32];
inline ucontext_t scheduler, threads[1024];
inline std::function<void()> kernel;
inline bool finished[1024], progress;

/// Waits for the group's other threads, and returns the value of each.
inline std::vector<double>& Meet(Meeting& meeting, size_t size, double value) {
  meeting.arriving.resize(size);
  meeting.arriving[threadIdx.x % size] = value;
  const size_t round = meeting.round;
  progress = true;
  if (++meeting.arrived == size) {
    meeting.met = meeting.arriving;
    meeting.arrived = 0;
    ++meeting.round;
  }
  do {
    swapcontext(&threads[threadIdx.x], &scheduler);
  } while (meeting.round == round);
  return meeting.met;
}

inline bool All(const std::vector<double>& votes) {
  return std::count(votes.begin(), votes.end(), 0) == 0;
}

inline void RunThread() {
  kernel();
  finished[threadIdx.x] = progress = true;
}

inline void RunBlock() {
  static char stacks[1024][64 << 10];
  const unsigned size = blockDim.x;
  for (unsigned i = 0; i < size; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
    threads[i].uc_link = &scheduler;
    makecontext(&threads[i], RunThread, 0);
    finished[i] = false;
  }
  while (std::count(finished, finished + size, false)) {
    progress = false;
    for (unsigned i = 0; i < size; ++i) {
      threadIdx.x = backwards ? size - 1 - i : i;
      if (!finished[threadIdx.x])
        swapcontext(&scheduler, &threads[threadIdx.x]);
    }
    if (!progress) throw std::logic_error("Not every thread reached a barrier");
  }
}

}  // namespace emulation

inline bool __syncthreads_and(bool vote) {
  return emulation::All(emulation::Meet(emulation::block, blockDim.x, vote));
}
inline void __syncthreads() { __syncthreads_and(true); }
inline bool __all_sync(unsigned, bool vote) {
  using namespace emulation;
  return All(Meet(warps[threadIdx.x / 32], 32, vote));
}
template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  using namespace emulation;
  const auto& lanes = Meet(warps[threadIdx.x / 32], 32, value);
  return lanes[threadIdx.x % 32 ^ distance];
}
inline int atomicAdd(int* total, int value) {
  return (*total += value) - value;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
using cudaStream_t = void*;
struct cudaLaunchConfig_t {
  cudaStream_t stream;
  dim3 gridDim, blockDim;
};

// The only other streams are for capturing: they list what is launched on them.
using cudaGraph_t = std::vector<std::function<void()>>*;
using cudaGraphExec_t = cudaGraph_t;
enum { cudaStreamNonBlocking, cudaStreamCaptureModeRelaxed };
namespace emulation {
inline int captures, replays;
}
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) {
  *stream = new std::remove_pointer_t<cudaGraph_t>;
  return cudaSuccess;
}
inline cudaError_t cudaStreamBeginCapture(cudaStream_t, int) {
  ++emulation::captures;
  return cudaSuccess;
}
inline cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* copy,
                                                 cudaGraph_t graph, int) {
  *copy = new auto(*graph);
  return cudaSuccess;
}
inline cudaError_t cudaStreamEndCapture(cudaStream_t stream,
                                        cudaGraph_t* graph) {
  return cudaGraphInstantiateWithFlags(graph, cudaGraph_t(stream), 0);
}
inline cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  ++emulation::replays;
  for (const auto& launch : *graph) launch();
  return cudaSuccess;
}
inline void cudaGraphDestroy(void* graph) { delete cudaGraph_t(graph); }
#define cudaGraphExecDestroy cudaGraphDestroy
#define cudaStreamDestroy cudaGraphDestroy

template <typename Kernel, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel,
                               Arguments... arguments) {
  if (config->stream) {
    const cudaLaunchConfig_t later{nullptr, config->gridDim, config->blockDim};
    cudaGraph_t(config->stream)->push_back([=] {
      cudaLaunchKernelEx(&later, kernel, arguments...);
    });
    return cudaSuccess;
  }
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  if (!gridDim.x || !gridDim.y || !blockDim.x || blockDim.x % 32) {
    return cudaErrorInvalidConfiguration;
  }
  emulation::kernel = [&] { kernel(arguments...); };
  const unsigned blocks = gridDim.x * gridDim.y;
  for (unsigned i = 0; i < blocks; ++i) {
    const unsigned block = emulation::backwards ? blocks - 1 - i : i;
    blockIdx = {block % gridDim.x, block / gridDim.x};
    emulation::RunBlock();
  }
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "bad launch"; }
inline cudaError_t cudaStreamSynchronize(void*) { return cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t size) {
  std::memset(to, byte, size);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t size,
                              cudaMemcpyKind) {
  std::memcpy(to, from, size);
  return cudaSuccess;
}
/// New memory reads as NaN or -1, so that using it unwritten shows.
template <typename T>
cudaError_t cudaMalloc(T** pointer, size_t size) {
  *pointer = static_cast<T*>(std::malloc(size));
  return cudaMemsetAsync(*pointer, 0xff, size);
}
inline cudaError_t cudaFree(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}
#define cudaMallocHost cudaMalloc
#define cudaFreeHost cudaFree

#endif  // TESTS_CUDA_ON_CPU_CUDA_RUNTIME_H_
