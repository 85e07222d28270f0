// Counter-based random numbers: a draw depends on its key and its counter
// alone.

#ifndef KERNELS_RANDOM_HPP_
#define KERNELS_RANDOM_HPP_

#include <cstdint>
#include <string_view>

#include "kernels/compiler.hpp"

namespace kernels {

/// 64 random bits that depend on the arguments alone. `Random(a, b, c)` is
/// `Random(Random(a, b), c)`, so a loop can take the constant part as its key.
/// This is SplitMix64's output number `counter` for the seed `key`.
KERNELS_HOST_DEVICE uint64_t Random(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

template <typename... More>
KERNELS_HOST_DEVICE uint64_t Random(uint64_t key, uint64_t first,
                                    uint64_t second, More... more) {
  return Random(Random(key, first), second, more...);
}

/// A key for one named use of a seed, so that two uses draw independently.
inline uint64_t RandomKey(uint64_t seed, std::string_view name) {
  for (const unsigned char letter : name) seed = Random(seed, letter);
  return seed;
}

/// Random bits as a number in [0, 1).
KERNELS_HOST_DEVICE float RandomFraction(uint64_t bits) {
  return static_cast<int32_t>(bits >> 40) * 0x1p-24f;
}

/// Random bits as one of 0 to `count` - 1.
KERNELS_HOST_DEVICE uint32_t RandomBelow(uint64_t bits, uint32_t count) {
  const uint64_t low = (bits & 0xffffffff) * count;
  return ((bits >> 32) * count + (low >> 32)) >> 32;
}

}  // namespace kernels

#endif  // KERNELS_RANDOM_HPP_
