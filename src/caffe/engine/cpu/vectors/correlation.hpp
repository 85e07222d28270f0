// The rows of a depthwise convolution. Only for kernels.hpp.

#ifndef CAFFE_ENGINE_CPU_VECTORS_CORRELATION_HPP_
#define CAFFE_ENGINE_CPU_VECTORS_CORRELATION_HPP_

namespace caffe::engine {
namespace {

constexpr int kTileOutputs = 7;  // The maps of most nets are multiples of it.

/// Outputs from `first` on, for every channel. Each input is loaded once for
/// all the outputs that it reaches.
template <typename T, bool kForWeights, int kWidth, int kStride>
[[gnu::noinline]] void CorrelateTile(const Correlation& row, int first) {
  constexpr int kSpan = (kTileOutputs - 1) * kStride + kWidth;
  const Correlation r = row;
  const int outputs = r.outputs - first;
  for (int c = 0; c < r.channels; c += kLanes) {
    const int lanes = std::min(r.channels - c, kLanes);
    T* out = static_cast<T*>(r.out) + first * r.out_pitch + c;
    Vector y[kTileOutputs];
    const Vector bias =
        r.finish.bias ? Read(r.finish.bias + c, lanes) : Vector{};
#pragma GCC unroll 8
    for (int t = 0; t < kTileOutputs; ++t) {
      y[t] = bias;
      if ((kForWeights || r.finish.adds) && t < outputs)
        y[t] += Read(out + t * r.out_pitch, lanes);
    }
    for (const Correlation::Run* run = r.runs; run < r.runs + r.run_count;
         ++run) {
      const T* in =
          static_cast<const T*>(run->in) + first * kStride * r.in_pitch + c;
      const int begin = run->begin - first * kStride,
                end = run->end - first * kStride;
      float* weights = run->weights + c;
      Vector w[kWidth];
#pragma GCC unroll 8
      for (int k = 0; k < kWidth; ++k)
        w[k] =
            kForWeights ? Vector{} : Read(weights + k * r.weight_pitch, kLanes);
#pragma GCC unroll 32
      for (int q = 0; q < kSpan; ++q, in += r.in_pitch) {
        if (q < begin || q >= end) continue;
        const Vector x = Read(in, lanes);
#pragma GCC unroll 8
        for (int t = 0; t < kTileOutputs; ++t) {
          const int k = q - t * kStride;
          if (k < 0 || k >= kWidth) continue;
          kForWeights ? w[k] += x * y[t] : y[t] += x * w[k];
        }
      }
#pragma GCC unroll 8
      for (int k = 0; k < kWidth * kForWeights; ++k) {
        float* sum = weights + k * r.weight_pitch;
        Write(Read(sum, kLanes) + w[k], sum, kLanes);
      }
    }
#pragma GCC unroll 8
    for (int t = 0; t < kTileOutputs * !kForWeights; ++t) {
      if (r.finish.slope != 1) y[t] = Rectify(y[t], r.finish.slope);
      if (t < outputs) Write(y[t], out + t * r.out_pitch, lanes);
    }
  }
}

template <bool kForWeights>
void Correlate(const Correlation& row) {
  WithLanesOf(row.type, [&](auto type) {
    WithCount<Correlation::kMostWidth>(row.width, [&](auto width) {
      // Only odd kernels come with a stride.
      WithCount<width() % 2 ? Correlation::kMostStride : 1>(
          row.stride, [&](auto stride) {
            for (int first = 0; first < row.outputs; first += kTileOutputs) {
              CorrelateTile<decltype(type), kForWeights, width(), stride()>(
                  row, first);
            }
          });
    });
  });
}

}  // namespace
}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_VECTORS_CORRELATION_HPP_
