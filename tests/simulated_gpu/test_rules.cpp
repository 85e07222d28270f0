// Plants each mistake that the simulated card is meant to catch.
#include <cublas_v2.h>
#include <cudnn.h>
#include <gtest/gtest.h>
#include <simulated_gpu.h>

#include <cmath>
#include <memory>

#include "kernels/launch.cuh"

namespace {

using kernels::cuda::Launch;
using kernels::cuda::LaunchOn;

__global__ void Set(float* to, float value) { to[threadIdx.x] = value; }
__global__ void Copy(const float* from, float* to) { *to = *from; }
__global__ void HalfMeet() {
  if (threadIdx.x % 2) __syncthreads();
}

struct Wrapped {
  float* to;
};
__global__ void SetWrapped(Wrapped wrapped) { *wrapped.to = 1; }

class SimulatedGpu : public testing::Test {
 protected:
  SimulatedGpu() {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    cudaMalloc(&a, 64);
    cudaMalloc(&b, 64);
    cudaMallocHost(&pinned, 64);
    cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
    cudaEventCreate(&event);
    Wait();
    simulated_gpu_reset_counts();
  }
  ~SimulatedGpu() {
    cudaFree(a);
    cudaFree(b);
    cudaFreeHost(pinned);
    cudaStreamDestroy(side);
    cudaEventDestroy(event);
  }

  static void Wait() { cudaStreamSynchronize(nullptr); }
  static float Read(const float* on_card) {
    float value;
    cudaMemcpy(&value, on_card, sizeof value, cudaMemcpyDeviceToHost);
    return value;
  }
  void BeginCapture() {
    cudaStreamBeginCapture(side, cudaStreamCaptureModeRelaxed);
  }
  std::shared_ptr<CUgraphExec_st> EndCapture() {
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    cudaStreamEndCapture(side, &graph);
    cudaGraphInstantiateWithFlags(&ready, graph, 0);
    cudaGraphDestroy(graph);
    return {ready, cudaGraphExecDestroy};
  }

  float *a, *b, *pinned;
  cudaStream_t side;
  cudaEvent_t event;
};

TEST_F(SimulatedGpu, TheHostCannotReadDeviceMemory) {
  EXPECT_EXIT(std::exit(*static_cast<volatile float*>(a) > 0),
              testing::KilledBySignal(SIGSEGV), "");
}

TEST_F(SimulatedGpu, NewMemoryIsNan) { EXPECT_TRUE(std::isnan(Read(a))); }

TEST_F(SimulatedGpu, AHostThatDoesNotWaitReadsTheOldValue) {
  *pinned = 0;
  Launch(Set, 1, 1, pinned, 1);
  EXPECT_EQ(*pinned, 0);
  Wait();
  EXPECT_EQ(*pinned, 1);
}

TEST_F(SimulatedGpu, AHostThatDoesNotWaitSpoilsItsUpload) {
  *pinned = 1;
  cudaMemcpyAsync(a, pinned, 4, cudaMemcpyHostToDevice);
  *pinned = 2;
  EXPECT_EQ(Read(a), 2);
}

TEST_F(SimulatedGpu, AStreamThatDoesNotWaitReadsTheOldValue) {
  LaunchOn(side, Set, 1, 1, a, 1);
  Launch(Copy, 1, 1, a, b);
  EXPECT_TRUE(std::isnan(Read(b)));
  cudaEventRecord(event, side);
  cudaStreamWaitEvent(nullptr, event);
  Launch(Copy, 1, 1, a, b);
  EXPECT_EQ(Read(b), 1);
}

TEST_F(SimulatedGpu, ABlockingStreamTakesTurnsWithTheDefaultOne) {
  cudaStream_t blocking;
  cudaStreamCreate(&blocking);
  Launch(Set, 1, 1, a, 1);
  LaunchOn(blocking, Copy, 1, 1, a, b);
  EXPECT_EQ(Read(b), 1);
  cudaStreamDestroy(blocking);
}

TEST_F(SimulatedGpu, AStalePointerInAGraphIsAFault) {
  BeginCapture();
  LaunchOn(side, SetWrapped, 1, 1, Wrapped{a});
  const auto graph = EndCapture();
  EXPECT_TRUE(std::isnan(Read(a)));
  cudaGraphLaunch(graph.get(), nullptr);
  EXPECT_EQ(Read(a), 1);
  cudaFree(a);
  cudaMalloc(&a, 64);
  EXPECT_DEATH(cudaGraphLaunch(graph.get(), nullptr),
               "in a graph was given a stale pointer");
}

TEST_F(SimulatedGpu, UsingMemoryAfterItsStreamFreedItIsAFault) {
  const auto race = [&] {
    void* pooled;
    cudaMallocAsync(&pooled, 4, nullptr);
    LaunchOn(side, Set, 1, 1, static_cast<float*>(pooled), 1);
    cudaFreeAsync(pooled, nullptr);
    Wait();
    cudaStreamSynchronize(side);
  };
  EXPECT_DEATH(race(), "after the cudaFreeAsync");
}

TEST_F(SimulatedGpu, WaitingDuringACaptureIsAFault) {
  EXPECT_DEATH((BeginCapture(), cudaStreamSynchronize(side)),
               "during a capture");
  EXPECT_DEATH(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeRelaxed),
               "cannot be captured");
}

TEST_F(SimulatedGpu, TheWrongCardIsAFault) {
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidDevice);
  EXPECT_DEATH((cudaSetDevice(1), Launch(Set, 1, 1, a, 1)),
               "memory of another card");
  EXPECT_DEATH((cudaSetDevice(1), cudaEventRecord(event)),
               "stream of another card");
  cublasHandle_t handle;
  cublasCreate(&handle);
  EXPECT_DEATH((cudaSetDevice(1), cublasSasum(handle, 1, a, 1, pinned)),
               "another card than its own");
  cublasDestroy(handle);
}

TEST_F(SimulatedGpu, BadPointersAreFaults) {
  float on_stack;
  EXPECT_DEATH(Launch(Set, 1, 1, &on_stack, 1), "a host pointer");
  EXPECT_DEATH(Launch(SetWrapped, 1, 1, Wrapped{&on_stack}), "a host pointer");
  EXPECT_DEATH(
      Launch(Set, 1, 1,
             reinterpret_cast<float*>(reinterpret_cast<char*>(a) + 2), 1),
      "misaligned");
  EXPECT_DEATH(cudaMemset(a, 0, 65), "past the end");
  EXPECT_DEATH((Launch(Set, 1, 17, a, 1), Wait(), cudaFree(a)),
               "wrote outside");
}

TEST_F(SimulatedGpu, ABarrierThatSomeThreadsSkipIsAFault) {
  EXPECT_DEATH((Launch(HalfMeet, 1, 32), Wait()), "reached a barrier");
}

TEST_F(SimulatedGpu, ALeakedHandleIsAFault) {
  cudnnHandle_t handle;
  EXPECT_DEATH(
      (simulated_gpu_set("leak_check", 1), cudnnCreate(&handle), std::exit(0)),
      "never freed.*cuDNN handle");
}

TEST_F(SimulatedGpu, APoolKeepsFreedMemoryUntilTheHostWaits) {
  const double before = simulated_gpu_count("memory");
  const double capacity = simulated_gpu_set("capacity", before + 1024);
  void *block, *other;
  EXPECT_EQ(cudaMallocAsync(&block, 1024, nullptr), cudaSuccess);
  cudaFreeAsync(block, nullptr);
  EXPECT_EQ(cudaMalloc(&other, 1), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  Wait();
  EXPECT_EQ(simulated_gpu_count("memory"), before);
  EXPECT_EQ(simulated_gpu_count("peak"), before + 1024);
  simulated_gpu_set("capacity", capacity);
}

TEST_F(SimulatedGpu, CountsTheSameWithoutArithmetic) {
  for (const bool arithmetic : {false, true}) {
    simulated_gpu_set("arithmetic", arithmetic);
    simulated_gpu_reset_counts();
    cudaMemcpyAsync(a, pinned, 64, cudaMemcpyHostToDevice);
    Launch(Set, 1, 1, a, 1);
    EXPECT_EQ(Read(a), arithmetic);
    Wait();
    EXPECT_EQ(simulated_gpu_count("launches"), 3);
    EXPECT_EQ(simulated_gpu_count("waits"), 1);
    EXPECT_EQ(simulated_gpu_count("uploaded"), 64);
    EXPECT_EQ(simulated_gpu_count("downloaded"), 4);
    EXPECT_EQ(simulated_gpu_count("traffic"), 68);
  }
}

}  // namespace
