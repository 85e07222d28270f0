// InnerProduct and Softmax on the CPU: the head of a net with many classes.

#include <algorithm>

#include "caffe/engine/cpu/cpu_device.hpp"
#include "caffe/engine/layers.hpp"
#include "kernels/compiler.hpp"
#include "kernels/exp.hpp"
#include "kernels/sgemm.hpp"

namespace caffe::engine {
namespace {

KERNELS_SIMD_CLONES void SoftmaxRow(int size, const float* x, float* y) {
  float largest = x[0];
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < size; ++i) largest = x[i] > largest ? x[i] : largest;
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < size; ++i)
    sum += y[i] = kernels::ExpOfNegative(x[i] - largest);
  const float total = sum;
#pragma omp simd
  for (int i = 0; i < size; ++i) y[i] /= total;
}

}  // namespace

void InnerProduct::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  if (transpose_ || bottom[0]->count() == 0)
    return InnerProductLayer::Forward_cpu(bottom, top);
  float* y = top[0]->mutable_cpu_data();
  for (int i = 0; bias_term_ && i < M_; ++i) {
    std::copy_n(blobs_[1]->cpu_data(), N_, y + i * N_);
  }
  kernels::Sgemm(false, true, M_, N_, K_, bottom[0]->cpu_data(),
                 blobs_[0]->cpu_data(), y, bias_term_);
}

void InnerProduct::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                                const Blobs& bottom) {
  if (transpose_ || bottom[0]->count() == 0) {
    return InnerProductLayer::Backward_cpu(top, propagate_down, bottom);
  }
  const float* dy = top[0]->cpu_diff();
  if (param_propagate_down(0)) {
    kernels::Sgemm(true, false, N_, K_, M_, dy, bottom[0]->cpu_data(),
                   blobs_[0]->mutable_cpu_diff(), true);
  }
  if (bias_term_ && param_propagate_down(1)) {
    float* sums = blobs_[1]->mutable_cpu_diff();
    for (int i = 0; i < M_; ++i) AddFloats(N_, dy + i * N_, sums);
  }
  if (propagate_down[0]) {
    kernels::Sgemm(false, false, M_, K_, N_, dy, blobs_[0]->cpu_data(),
                   bottom[0]->mutable_cpu_diff(), false);
  }
}

void Softmax::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  if (inner_num_ != 1 || top[0]->count() == 0) {
    return SoftmaxLayer::Forward_cpu(bottom, top);
  }
  const int classes = bottom[0]->shape(softmax_axis_);
  const float* x = bottom[0]->cpu_data();
  float* y = top[0]->mutable_cpu_data();
  ParallelFor(outer_num_, top[0]->count(), [&](int64_t i) {
    SoftmaxRow(classes, x + i * classes, y + i * classes);
  });
}

}  // namespace caffe::engine
