// Pooling on the CPU, a block of planes at a time, one plane in each lane.

#include <omp.h>

#include <algorithm>
#include <cfloat>
#include <vector>

#include "caffe/engines/canvas.hpp"
#include "caffe/engines/layers.hpp"
#include "caffe/engines/memory.hpp"
#include "caffe/util/simd.hpp"

namespace caffe::engines {

/// One output's reach along an axis. `padded` also counts the padding, which
/// Caffe's average divides by.
struct Window {
  int begin, end, padded;
};

struct Pooling::Plan {
  int width;
  std::vector<Window> rows, columns;
  Places in, out;
};

namespace {

using Plan = Pooling::Plan;

std::vector<Window> Windows(int outputs, int size, int kernel, int stride,
                            int pad) {
  std::vector<Window> windows;
  for (int i = 0; i < outputs; ++i) {
    const int begin = i * stride - pad;
    const int end = std::min(begin + kernel, size + pad);
    windows.push_back({std::max(begin, 0), std::min(end, size), end - begin});
  }
  return windows;
}

/// Leaves `winners` in the shape (output, kBlock). Of equal values the first
/// wins, as in Caffe.
CAFFE_SIMD_CLONES void MaxForward(const Plan& plan, int planes, const float* x,
                                  float* y, int* winners, float* in,
                                  float* out) {
  Paint(plan.in, planes, x, in);
  float* next = out;
  for (const Window row : plan.rows) {
    for (const Window column : plan.columns) {
      alignas(64) float best[kBlock];
      alignas(64) int winner[kBlock];
      std::fill_n(best, kBlock, -FLT_MAX);
      std::fill_n(winner, kBlock, -1);
      for (int h = row.begin; h < row.end; ++h) {
        for (int w = column.begin; w < column.end; ++w) {
          const int i = h * plan.width + w;
          const float* values = in + int64_t{i} * kBlock;
#pragma omp simd
          for (int c = 0; c < kBlock; ++c) {
            const float value = values[c], old = best[c];
            winner[c] += (i - winner[c]) & -static_cast<int>(value > old);
            best[c] = value > old ? value : old;
          }
        }
      }
      next = std::copy_n(best, kBlock, next);
      winners = std::copy_n(winner, kBlock, winners);
    }
  }
  Lift(plan.out, planes, out, y);
}

void MaxBackward(const Plan& plan, int planes, const int* winners,
                 const float* dy, float* dx) {
  for (int c = 0; c < planes; ++c, dx += plan.in.size()) {
    std::fill_n(dx, plan.in.size(), 0.f);
    for (size_t i = 0; i < plan.out.size(); ++i, ++dy) {
      const int winner = winners[i * kBlock + c];
      if (winner >= 0) dx[winner] += *dy;
    }
  }
}

/// Forward, each output gains its window's share; backward, the reverse.
template <bool kForward>
CAFFE_SIMD_CLONES void Average(const Plan& plan, int planes, const float* from,
                               float* to, float* in, float* out) {
  Paint(kForward ? plan.in : plan.out, planes, from, kForward ? in : out);
  std::fill_n(kForward ? out : in,
              (kForward ? plan.out : plan.in).size() * kBlock, 0.f);
  float* output = out;
  for (const Window row : plan.rows) {
    for (const Window column : plan.columns) {
      const auto divide = [&] {
        for (int c = 0; c < kBlock; ++c)
          output[c] /= row.padded * column.padded;
      };
      if (!kForward) divide();
      for (int64_t h = row.begin; h < row.end; ++h) {
        for (int w = column.begin; w < column.end; ++w) {
          float* input = in + (h * plan.width + w) * kBlock;
#pragma omp simd
          for (int c = 0; c < kBlock; ++c) {
            (kForward ? output : input)[c] += (kForward ? input : output)[c];
          }
        }
      }
      if (kForward) divide();
      output += kBlock;
    }
  }
  Lift(kForward ? plan.out : plan.in, planes, kForward ? out : in, to);
}

/// Calls body(first plane, planes, input canvas, output canvas) on each block.
template <typename Body>
void ForEachBlock(const Plan& plan, int64_t planes, const Body& body) {
  const int64_t in = plan.in.size() * kBlock, out = plan.out.size() * kBlock;
  const int64_t blocks = CeilDiv(planes, kBlock);
  const int64_t shares = std::min<int64_t>(blocks, omp_get_max_threads());
  float* canvases = HostScratch({sizeof(float) * (in + out) * shares})[0];
  ParallelFor(shares, blocks * in, [&](int64_t share) {
    float* own = canvases + share * (in + out);
    for (int64_t i = share * blocks / shares; i < (share + 1) * blocks / shares;
         ++i) {
      body(i * kBlock, std::min<int64_t>(kBlock, planes - i * kBlock), own,
           own + in);
    }
  });
}

}  // namespace

bool Pooling::Covers(const Blobs& top) const {
  // With fewer planes, most of a canvas would be wasted.
  return top.size() == 1 && top[0]->count(0, 2) >= kBlock / 4 &&
         layer_param_.pooling_param().pool() != PoolingParameter::STOCHASTIC;
}

Pooling::Plan Pooling::plan() const {
  return {width_,
          Windows(pooled_height_, height_, kernel_h_, stride_h_, pad_h_),
          Windows(pooled_width_, width_, kernel_w_, stride_w_, pad_w_),
          PlacesFor(height_, width_, 0, 0, width_),
          PlacesFor(pooled_height_, pooled_width_, 0, 0, pooled_width_)};
}

void Pooling::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  if (!Covers(top)) return PoolingLayer::Forward_cpu(bottom, top);
  const Plan p = plan();
  const int planes = top[0]->count(0, 2);
  const int inputs = p.in.size(), outputs = p.out.size();
  const float* x = bottom[0]->cpu_data();
  float* y = top[0]->mutable_cpu_data();
  inputs_seen_ = inputs;
  if (is_max()) winners_.resize(CeilDiv(planes, kBlock) * kBlock * outputs);
  ForEachBlock(p, planes, [&](int64_t i, int count, float* in, float* out) {
    if (is_max()) {
      MaxForward(p, count, x + i * inputs, y + i * outputs,
                 &winners_[i * outputs], in, out);
    } else {
      Average<true>(p, count, x + i * inputs, y + i * outputs, in, out);
    }
  });
}

void Pooling::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                           const Blobs& bottom) {
  if (!Covers(top))
    return PoolingLayer::Backward_cpu(top, propagate_down, bottom);
  if (!propagate_down[0]) return;
  const Plan p = plan();
  const int planes = top[0]->count(0, 2);
  const int inputs = p.in.size(), outputs = p.out.size();
  const float* dy = top[0]->cpu_diff();
  float* dx = bottom[0]->mutable_cpu_diff();
  REFUSE_IF(is_max() &&
            (winners_.size() != CeilDiv(planes, kBlock) * kBlock * outputs ||
             inputs != inputs_seen_))
      << "Run the forward pass on the CPU, at this shape, before the backward "
         "one.";
  ForEachBlock(p, planes, [&](int64_t i, int count, float* in, float* out) {
    if (is_max()) {
      MaxBackward(p, count, &winners_[i * outputs], dy + i * outputs,
                  dx + i * inputs);
    } else {
      Average<false>(p, count, dy + i * outputs, dx + i * inputs, in, out);
    }
  });
}

}  // namespace caffe::engines
