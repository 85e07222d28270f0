// Eltwise and Split on the CPU: each sums blobs one way and fans out the other.

#include <vector>

#include "caffe/engines/layers.hpp"
#include "caffe/engines/parallel.hpp"
#include "caffe/util/simd.hpp"

namespace caffe::engines {
namespace {

CAFFE_SIMD_CLONES void Multiply(int size, float a, const float* x, float* out) {
#pragma omp simd
  for (int i = 0; i < size; ++i) out[i] = a * x[i];
}

CAFFE_SIMD_CLONES void Combine(int size, float a, const float* x, float b,
                               const float* y, float* out) {
#pragma omp simd
  for (int i = 0; i < size; ++i) out[i] = a * x[i] + b * y[i];
}

void WeightedSum(int count, const std::vector<float>& weights,
                 const std::vector<const float*>& terms, float* sum) {
  ForEachPiece(count, [&](int64_t at, int size) {
    if (terms.size() == 1) {
      return Multiply(size, weights[0], terms[0] + at, sum + at);
    }
    Combine(size, weights[0], terms[0] + at, weights[1], terms[1] + at,
            sum + at);
    for (size_t k = 2; k < terms.size(); ++k) {
      Combine(size, 1, sum + at, weights[k], terms[k] + at, sum + at);
    }
  });
}

}  // namespace

void Eltwise::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  if (op_ != EltwiseParameter::SUM)
    return EltwiseLayer::Forward_cpu(bottom, top);
  std::vector<const float*> terms;
  for (const Blob<float>* blob : bottom) terms.push_back(blob->cpu_data());
  WeightedSum(top[0]->count(), coeffs_, terms, top[0]->mutable_cpu_data());
}

void Eltwise::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                           const Blobs& bottom) {
  if (op_ != EltwiseParameter::SUM) {
    return EltwiseLayer::Backward_cpu(top, propagate_down, bottom);
  }
  const float* dy = top[0]->cpu_diff();
  std::vector<float*> dx(bottom.size());
  for (size_t k = 0; k < bottom.size(); ++k) {
    if (propagate_down[k]) dx[k] = bottom[k]->mutable_cpu_diff();
  }
  ForEachPiece(top[0]->count(), [&](int64_t at, int size) {
    // Last to first, because the first bottom may be the top.
    for (size_t k = dx.size(); k-- > 0;) {
      if (dx[k]) Multiply(size, coeffs_[k], dy + at, dx[k] + at);
    }
  });
}

void Split::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                         const Blobs& bottom) {
  if (!propagate_down[0]) return;
  std::vector<const float*> terms;
  for (const Blob<float>* blob : top) terms.push_back(blob->cpu_diff());
  WeightedSum(count_, std::vector<float>(top.size(), 1), terms,
              bottom[0]->mutable_cpu_diff());
}

}  // namespace caffe::engines
