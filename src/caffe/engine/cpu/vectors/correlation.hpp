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
    // The walk across the channels defeats the hardware's prefetcher.
    const int64_t done =
        int64_t{first} * r.channels + c * std::min(outputs, kTileOutputs);
    for (const Ahead& rows : r.ahead) {
      for (int line = 0; line < kTileOutputs * kLanes * rows.bytes;
           line += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(
                               rows.start + done * rows.bytes + line),
                           0, 2);
      }
    }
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
    if (kForWeights) continue;
    Activate<kTileOutputs>(r.finish.activation,
                           [&](const auto& body) KERNELS_INLINED {
#pragma GCC unroll 8
                             for (Vector& v : y) body(v);
                           });
#pragma GCC unroll 8
    for (int t = 0; t < kTileOutputs; ++t) {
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
