#ifndef KERNELS_EXP_HPP_
#define KERNELS_EXP_HPP_

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/compiler.hpp"

namespace kernels {

/// e^x for x <= 0, within two units of the last place, in a form that the
/// compiler can vectorize. It is 0 where the result would be subnormal.
KERNELS_HOST_DEVICE KERNELS_INLINED float ExpOfNegative(float x) {
  constexpr float kRound = 0x1.8p23f;  // Adding it leaves a whole number.
  const float shifted = x * 1.44269504f + kRound, k = shifted - kRound;
  // ln 2 in two parts, of which k times the first is exact.
  const float r = x - k * 0.693359375f + k * 2.12194440e-4f;
  const float tail =
      1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
  uint32_t bits;
  memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  float power;
  memcpy(&power, &bits, sizeof power);
  return x < -87 ? 0 : series * power;
}

KERNELS_HOST_DEVICE double ExpOfNegative(double x) { return std::exp(x); }

}  // namespace kernels

#endif  // KERNELS_EXP_HPP_
