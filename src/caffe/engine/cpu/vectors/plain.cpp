// For the 16-byte vectors that every processor has.

#include "caffe/engine/cpu/vector_kernels.hpp"

namespace caffe::engine {
namespace {

using Vector = float __attribute__((vector_size(16)));
constexpr int kAcross = 2;
constexpr bool kBfloats = false;

Vector Read(const float* from, int count) {
  Vector values{};
  count == 4 ? std::memcpy(&values, from, sizeof values)
             : std::memcpy(&values, from, sizeof(float) * count);
  return values;
}

void Write(Vector values, float* to, int count) {
  count == 4 ? std::memcpy(to, &values, sizeof values)
             : std::memcpy(to, &values, sizeof(float) * count);
}

}  // namespace
}  // namespace caffe::engine

#define CAFFE_VECTOR_KERNELS kPlainKernels
#include "kernels.hpp"
