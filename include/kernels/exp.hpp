#ifndef KERNELS_EXP_HPP_
#define KERNELS_EXP_HPP_

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/compiler.hpp"

namespace kernels {

/// 2^x for x from -126 to 126, within 3e-7, in a form that the compiler can
/// vectorize. Its speed is its latency, so the polynomial is in Estrin's form.
KERNELS_HOST_DEVICE KERNELS_INLINED float Exp2(float x) {
  constexpr float kRound = 0x1.8p23f + 127;  // Adding it leaves an exponent.
  const float shifted = x + kRound, f = x - (shifted - kRound), square = f * f;
  // The minimax polynomial of 2^f, for f from -1/2 to 1/2.
  const float series =
      (1 + 0.693146978f * f) +
      square * ((0.240222421f + 0.0555073375f * f) +
                square * (0.00967151293f + 0.00132647273f * f));
  uint32_t bits;
  memcpy(&bits, &shifted, sizeof bits);
  bits <<= 23;
  float power;
  memcpy(&power, &bits, sizeof power);
  return series * power;
}

KERNELS_HOST_DEVICE double Exp2(double x) { return std::exp2(x); }

/// e^x for x <= 0. It is 0 where a float would be subnormal.
template <typename T>
KERNELS_HOST_DEVICE KERNELS_INLINED T ExpOfNegative(T x) {
  const T value = Exp2(x * T(M_LOG2E));
  return x < -87 ? 0 : value;
}

}  // namespace kernels

#endif  // KERNELS_EXP_HPP_
