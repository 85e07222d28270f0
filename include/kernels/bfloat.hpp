// bfloat16 is only a way to store values. Kernels load them, and work in float.

#ifndef KERNELS_BFLOAT_HPP_
#define KERNELS_BFLOAT_HPP_

#include <cstdint>
#include <cstring>

#include "kernels/compiler.hpp"

namespace kernels {

/// The upper half of a float.
enum class Bfloat : uint16_t {};

KERNELS_HOST_DEVICE double Load(double value) { return value; }
KERNELS_HOST_DEVICE void Store(double value, double& to) { to = value; }

KERNELS_HOST_DEVICE KERNELS_INLINED float Load(float value) { return value; }

KERNELS_HOST_DEVICE KERNELS_INLINED float Load(Bfloat value) {
  const uint32_t bits = static_cast<uint32_t>(value) << 16;
  float wide;
  memcpy(&wide, &bits, sizeof wide);
  return wide;
}

KERNELS_HOST_DEVICE KERNELS_INLINED void Store(float value, float& to) {
  to = value;
}

/// Rounds to the nearest, and ties to even.
KERNELS_HOST_DEVICE KERNELS_INLINED void Store(float value, Bfloat& to) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  // The carry could turn a NaN into a number.
  bits = value == value ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000;
  to = static_cast<Bfloat>(bits >> 16);
}

/// The type of the arithmetic on values that are stored as T.
template <typename T>
using Real = decltype(Load(T()));

}  // namespace kernels

#endif  // KERNELS_BFLOAT_HPP_
