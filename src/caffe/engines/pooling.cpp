#include <algorithm>
#include <cfloat>
#include <vector>

#include "caffe/engines/layers.hpp"
#include "caffe/engines/parallel.hpp"
#include "caffe/util/simd.hpp"

namespace caffe::engines {
namespace {

/// One output's reach along an axis. `padded` also counts the padding, which
/// Caffe's average divides by.
struct Window {
  int begin, end, padded;
};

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

struct Plane {
  int width;
  std::vector<Window> rows, columns;
};

void MaxForward(const Plane& plane, const float* x, float* y, int* winners) {
  for (const Window row : plane.rows) {
    for (const Window column : plane.columns) {
      float best = -FLT_MAX;
      int winner = -1;
      for (int h = row.begin; h < row.end; ++h) {
        for (int w = column.begin; w < column.end; ++w) {
          const int i = h * plane.width + w;
          // A branch here would be mispredicted half the time.
          winner += (i - winner) & -static_cast<int>(x[i] > best);
          best = std::max(best, x[i]);
        }
      }
      *y++ = best;
      *winners++ = winner;
    }
  }
}

void MaxBackward(int outputs, const int* winners, const float* dy, float* dx) {
  for (int i = 0; i < outputs; ++i) {
    if (winners[i] >= 0) dx[winners[i]] += dy[i];
  }
}

void AverageForward(const Plane& plane, const float* x, float* y) {
  for (const Window row : plane.rows) {
    for (const Window column : plane.columns) {
      float sum = 0;
      for (int h = row.begin; h < row.end; ++h) {
        for (int w = column.begin; w < column.end; ++w) {
          sum += x[h * plane.width + w];
        }
      }
      *y++ = sum / (row.padded * column.padded);
    }
  }
}

void AverageBackward(const Plane& plane, const float* dy, float* dx) {
  for (const Window row : plane.rows) {
    for (const Window column : plane.columns) {
      const float share = *dy++ / (row.padded * column.padded);
      for (int h = row.begin; h < row.end; ++h) {
        for (int w = column.begin; w < column.end; ++w) {
          dx[h * plane.width + w] += share;
        }
      }
    }
  }
}

}  // namespace

void Pooling::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  const Plane plane{
      width_, Windows(pooled_height_, height_, kernel_h_, stride_h_, pad_h_),
      Windows(pooled_width_, width_, kernel_w_, stride_w_, pad_w_)};
  const int inputs = bottom[0]->count(2), outputs = top[0]->count(2);
  const bool max = layer_param_.pooling_param().pool() == PoolingParameter::MAX;
  const float* x = bottom[0]->cpu_data();
  float* y = top[0]->mutable_cpu_data();
  int* winners = max ? max_idx_.mutable_cpu_data() : nullptr;
  ParallelFor(top[0]->count(0, 2), bottom[0]->count(), [&](int64_t i) {
    if (max) {
      MaxForward(plane, x + i * inputs, y + i * outputs, winners + i * outputs);
    } else {
      AverageForward(plane, x + i * inputs, y + i * outputs);
    }
  });
}

void Pooling::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                           const Blobs& bottom) {
  if (!propagate_down[0]) return;
  const Plane plane{
      width_, Windows(pooled_height_, height_, kernel_h_, stride_h_, pad_h_),
      Windows(pooled_width_, width_, kernel_w_, stride_w_, pad_w_)};
  const int inputs = bottom[0]->count(2), outputs = top[0]->count(2);
  const bool max = layer_param_.pooling_param().pool() == PoolingParameter::MAX;
  const float* dy = top[0]->cpu_diff();
  float* dx = bottom[0]->mutable_cpu_diff();
  const int* winners = max ? max_idx_.cpu_data() : nullptr;
  ParallelFor(top[0]->count(0, 2), bottom[0]->count(), [&](int64_t i) {
    std::fill_n(dx + i * inputs, inputs, 0.f);
    if (max) {
      MaxBackward(outputs, winners + i * outputs, dy + i * outputs,
                  dx + i * inputs);
    } else {
      AverageBackward(plane, dy + i * outputs, dx + i * inputs);
    }
  });
}

}  // namespace caffe::engines
