// InnerProduct and Softmax on the CPU: the head of a net with many classes.

#include <algorithm>
#include <cmath>
#include <dnnl.hpp>

#include "caffe/engines/layers.hpp"
#include "caffe/engines/parallel.hpp"

namespace caffe::engines {
namespace {

/// c = a b + beta c, all row-major, where c is m x n and a flag transposes.
void Gemm(bool flip_a, bool flip_b, int m, int n, int k, const float* a,
          const float* b, float beta, float* c) {
  CHECK(dnnl::sgemm(flip_a ? 'T' : 'N', flip_b ? 'T' : 'N', m, n, k, 1, a,
                    flip_a ? m : k, b, flip_b ? k : n, beta, c,
                    n) == dnnl::status::success);
}

void SoftmaxRow(int size, const float* x, float* y) {
  float largest = x[0];
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < size; ++i) largest = std::max(largest, x[i]);
  double sum = 0;
  for (int i = 0; i < size; ++i) y[i] = std::exp(x[i] - largest);
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < size; ++i) sum += y[i];
  const float total = sum;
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
  Gemm(false, true, M_, N_, K_, bottom[0]->cpu_data(), blobs_[0]->cpu_data(),
       bias_term_, y);
}

void InnerProduct::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                                const Blobs& bottom) {
  if (transpose_ || bottom[0]->count() == 0) {
    return InnerProductLayer::Backward_cpu(top, propagate_down, bottom);
  }
  const float* dy = top[0]->cpu_diff();
  if (param_propagate_down(0)) {
    Gemm(true, false, N_, K_, M_, dy, bottom[0]->cpu_data(), 1,
         blobs_[0]->mutable_cpu_diff());
  }
  if (param_propagate_down(1)) {
    ChannelDiffs diffs;
    diffs.bias = blobs_[1]->mutable_cpu_diff();
    CpuDevice().MapBackward({M_, N_, 1}, {}, false, nullptr, dy, diffs);
  }
  if (propagate_down[0]) {
    Gemm(false, false, M_, K_, N_, dy, blobs_[0]->cpu_data(), 0,
         bottom[0]->mutable_cpu_diff());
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

}  // namespace caffe::engines
