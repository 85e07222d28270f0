// The two types that activations have. Arithmetic is in float for both.

#ifndef CAFFE_ENGINE_VALUES_HPP_
#define CAFFE_ENGINE_VALUES_HPP_

#include <cstddef>
#include <cstdint>

#include "kernels/bfloat.hpp"
#include "kernels/parallel.hpp"

namespace caffe::engine {

using kernels::Bfloat, kernels::Load, kernels::Store;
using kernels::CeilDiv, kernels::ForEachPiece, kernels::kWorthProducts,
    kernels::kWorthThreads, kernels::ParallelFor;

enum class Type { kFloat, kBfloat };

constexpr size_t SizeOf(Type type) { return type == Type::kFloat ? 4 : 2; }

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
