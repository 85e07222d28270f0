#ifndef KERNELS_EXP_HPP_
#define KERNELS_EXP_HPP_

#include <cstdint>
#include <cstring>

namespace kernels {

/// e^x for x <= 0, within two units of the last place, in a form that the
/// compiler can vectorize. It is 0 where the result would be subnormal.
inline __attribute__((always_inline)) float ExpOfNegative(float x) {
  constexpr float kRound = 0x1.8p23f;  // Adding it leaves a whole number.
  const float shifted = x * 1.44269504f + kRound, k = shifted - kRound;
  // ln 2 in two parts, of which k times the first is exact.
  const float r = x - k * 0.693359375f + k * 2.12194440e-4f;
  float series = 1;
#pragma GCC unroll 8
  for (int n = 7; n > 0; --n) series = 1 + series * r * (1.f / n);
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  return x < -87 ? 0 : series * power;
}

}  // namespace kernels

#endif  // KERNELS_EXP_HPP_
