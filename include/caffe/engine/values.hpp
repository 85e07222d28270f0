// The two types that activations have. Arithmetic is in float for both.

#ifndef CAFFE_ENGINE_VALUES_HPP_
#define CAFFE_ENGINE_VALUES_HPP_

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/parallel.hpp"

namespace caffe::engine {

using kernels::CeilDiv, kernels::ForEachPiece, kernels::kWorthProducts,
    kernels::kWorthThreads, kernels::ParallelFor;

enum class Type { kFloat, kBfloat };

/// The upper half of a float.
enum class Bfloat : uint16_t {};

constexpr size_t SizeOf(Type type) { return type == Type::kFloat ? 4 : 2; }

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

/// Calls body(T()), where T is the C++ type.
template <typename Body>
void WithType(Type type, const Body& body) {
  type == Type::kFloat ? body(float()) : body(Bfloat());
}

/// The address of an array's value number `index`.
inline void* At(void* values, Type type, int64_t index) {
  return static_cast<char*>(values) + index * SizeOf(type);
}

inline const void* At(const void* values, Type type, int64_t index) {
  return At(const_cast<void*>(values), type, index);
}

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_VALUES_HPP_
