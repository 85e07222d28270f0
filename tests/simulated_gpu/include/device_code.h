// What a kernel's source needs to compile as plain C++, and to be launched.

#ifndef SIMULATED_GPU_DEVICE_CODE_H_
#define SIMULATED_GPU_DEVICE_CODE_H_

#include <math.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __shared__ static  // One block runs at a time.

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1)
      : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace simulated {

struct Argument {
  const void* bytes;
  size_t size;
  size_t points_at;  ///< For a pointer, the alignment of its type. Otherwise 0.
};

/// Runs one thread of a kernel, on the addresses of its arguments.
using Thread = void (*)(void* const* arguments);

/// The first argument is the kernel itself.
cudaError_t Launch(const cudaLaunchConfig_t& config, Thread thread,
                   std::initializer_list<Argument> arguments);

template <typename T>
Argument Describe(T& value) {
  // Stray bytes in padding could look like half of a device address.
  __builtin_clear_padding(&value);
  using Target = std::remove_pointer_t<T>;
  if constexpr (!std::is_pointer_v<T>) {
    return {&value, sizeof value, 0};
  } else if constexpr (std::is_object_v<Target>) {
    return {&value, sizeof value, alignof(Target)};
  } else {
    return {&value, sizeof value, 1};
  }
}

template <typename Kernel, typename... Arguments, size_t... kIndex>
cudaError_t Launch(const cudaLaunchConfig_t& config,
                   std::index_sequence<kIndex...>, Kernel kernel,
                   Arguments... arguments) {
  const Thread thread = [](void* const* at) {
    (*static_cast<Kernel*>(at[0]))(*static_cast<Arguments*>(at[kIndex + 1])...);
  };
  return Launch(config, thread, {Describe(kernel), Describe(arguments)...});
}

/// What the build puts in place of kernel<<<grid, block>>>.
template <typename Kernel>
auto Chevrons(Kernel kernel, dim3 grid, dim3 block) {
  return [=](auto... arguments) {
    Launch({grid, block, nullptr},
           std::make_index_sequence<sizeof...(arguments)>(), kernel,
           arguments...);
  };
}

// Each waits for its group's other threads, and returns the value of each.
const uint64_t* MeetBlock(uint64_t value);
const uint64_t* MeetWarp(unsigned mask, uint64_t value);

template <typename To, typename From>
To Bits(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

inline bool AllOf(const uint64_t* votes, unsigned count) {
  while (count && votes[count - 1]) --count;
  return count == 0;
}

}  // namespace simulated

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config,
                               void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  return simulated::Launch<decltype(kernel), Parameters...>(
      *config, std::index_sequence_for<Parameters...>(), kernel, arguments...);
}

inline void __syncthreads() { simulated::MeetBlock(0); }
inline bool __syncthreads_and(bool vote) {
  return simulated::AllOf(simulated::MeetBlock(vote), blockDim.x);
}
inline bool __all_sync(unsigned mask, bool vote) {
  return simulated::AllOf(simulated::MeetWarp(mask, vote), 32);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  using namespace simulated;
  const uint64_t* lanes = MeetWarp(mask, Bits<uint64_t>(value));
  return Bits<T>(lanes[threadIdx.x % 32 ^ distance]);
}
inline void __threadfence() {}

template <typename T>
T atomicAdd(T* total, std::common_type_t<T> value) {
  return std::exchange(*total, *total + value);
}
template <typename T>
T atomicCAS(T* place, std::common_type_t<T> expected,
            std::common_type_t<T> value) {
  return std::exchange(*place, *place == expected ? value : *place);
}
inline long long __double_as_longlong(double value) {
  return simulated::Bits<long long>(value);
}
inline double __longlong_as_double(long long bits) {
  return simulated::Bits<double>(bits);
}

// CUDA's take mixed types, and pass over a NaN.
template <typename A, typename B>
std::common_type_t<A, B> min(A a, B b) {
  return b < a || a != a ? b : a;
}
template <typename A, typename B>
std::common_type_t<A, B> max(A a, B b) {
  return b > a || a != a ? b : a;
}

#endif  // SIMULATED_GPU_DEVICE_CODE_H_
