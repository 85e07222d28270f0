// BatchNorm, Scale and the activations, on lines of pixels. Only for
// kernels.hpp.

#ifndef CAFFE_ENGINE_CPU_VECTORS_CHANNEL_LINES_HPP_
#define CAFFE_ENGINE_CPU_VECTORS_CHANNEL_LINES_HPP_

namespace caffe::engine {
namespace {

constexpr int kSideBySide = 4;

/// Calls body(index of the value, position in the line, lanes, number of lines
/// as a constant). Several lines at once share the loads of the coefficients
/// and the stores of the sums.
template <typename Body>
KERNELS_INLINE void ForEachVector(const Lines& lines, const Body& body) {
  const int64_t width = lines.width, end = lines.end;
  int64_t at = lines.begin;
  for (; at + kSideBySide * width <= end && width % kLanes == 0;
       at += kSideBySide * width) {
    for (int j = 0; j < width; j += kLanes)
      body(at + j, j, kLanes, std::integral_constant<int, kSideBySide>());
  }
  for (; at < end; at += width) {
    const int size = std::min(width, end - at);
    for (int j = 0; j < size; j += kLanes)
      body(at + j, j, std::min(size - j, kLanes),
           std::integral_constant<int, 1>());
  }
}

/// Calls body(line, its offset), unrolled.
template <int kCount, typename Body>
KERNELS_INLINE void ForEachLine(int64_t width, const Body& body) {
#pragma GCC unroll 4
  for (int line = 0; line < kCount; ++line) body(line, line * width);
}

/// Several lines at once are more streams than the hardware follows well.
template <typename T>
KERNELS_INLINE Vector ReadAndFetch(const T* from, int count, int64_t width) {
  __builtin_prefetch(from + 2 * kSideBySide * width);
  return Read(from, count);
}

KERNELS_INLINE void AddTo(float* sums, Vector term, int count) {
  Write(Read(sums, count) + term, sums, count);
}

void SumMoments(const Lines& lines, const void* values, Sums sums) {
  WithLanesOf(lines.type, [&](auto type) {
    const auto* x = static_cast<const decltype(type)*>(values);
    const float* means = lines.lanes.mean;
    const int64_t width = lines.width;
    ForEachVector(lines, [=](int64_t at, int j, int count,
                             auto group) KERNELS_INLINED {
      const Vector mean = Read(means + j, count);
      Vector sum{}, squares{};
      ForEachLine<group()>(width, [&](int, int64_t line) KERNELS_INLINED {
        const Vector offset = ReadAndFetch(x + at + line, count, width) - mean;
        sum += offset;
        squares += offset * offset;
      });
      AddTo(sums[0] + j, sum, count);
      AddTo(sums[1] + j, squares, count);
    });
  });
}

template <typename T, typename F, bool kAdds>
[[gnu::noinline]] void MapAs(const Lines& lines, const T* x, const T* addend,
                             T* y) {
  const Lines::Lanes k = lines.lanes;
  const float b = lines.activation.b;
  const int64_t width = lines.width;
  ForEachVector(lines, [=](int64_t at, int j, int count,
                           auto group) KERNELS_INLINED {
    const Vector mean = Read(k.mean + j, count), gain = Read(k.gain + j, count),
                 bias = Read(k.bias + j, count);
    Vector v[group()], slopes[group()];
    ForEachLine<group()>(width, [&](int n, int64_t line) KERNELS_INLINED {
      v[n] = (ReadAndFetch(x + at + line, count, width) - mean) * gain + bias;
      if (kAdds) v[n] += ReadAndFetch(addend + at + line, count, width);
      slopes[n] = Read(k.slope + j, count);
    });
    EachLane(v, slopes, [&](float v, float a) KERNELS_INLINED {
      return F::Value(v, {0, a, b});
    });
    ForEachLine<group()>(width, [&](int n, int64_t line) KERNELS_INLINED {
      Write(v[n], y + at + line, count);
    });
  });
}

void MapLines(const Lines& lines, const void* x, const void* addend, void* y) {
  WithLanesOf(lines.type, [&](auto type) {
    using T = decltype(type);
    const T *in = static_cast<const T*>(x),
            *more = static_cast<const T*>(addend);
    if (more)
      return MapAs<T, kernels::activations::ReLU, true>(lines, in, more,
                                                        static_cast<T*>(y));
    kernels::WithActivation(lines.activation.row, [&](auto f) {
      MapAs<T, decltype(f), false>(lines, in, more, static_cast<T*>(y));
    });
  });
}

template <typename T, bool kSum, Lines::Written kWritten,
          typename F = kernels::activations::ReLU>
[[gnu::noinline]] void GradientsAs(const Lines& lines, const void* input,
                                   const void* output, const void* diff,
                                   Sums sums, void* result) {
  const T *x = static_cast<const T*>(input), *y = static_cast<const T*>(output),
          *dy = static_cast<const T*>(diff);
  T* out = static_cast<T*>(result);
  const Lines::Lanes k = lines.lanes;
  const float b = lines.activation.b;
  const int64_t width = lines.width;
  ForEachVector(lines, [=](int64_t at, int j, int count,
                           auto group) KERNELS_INLINED {
    const Vector mean = Read(k.mean + j, count), gain = Read(k.gain + j, count),
                 bias = Read(k.bias + j, count);
    Vector offset{}, tilt{}, sum{}, dot{}, slope_diff{};
    if (!kSum)
      offset = Read(k.offset + j, count), tilt = Read(k.tilt + j, count);
    Vector centered[group()], v[group()], slopes[group()], settings[group()];
    ForEachLine<group()>(width, [&](int n, int64_t line) KERNELS_INLINED {
      centered[n] = ReadAndFetch(x + at + line, count, width) - mean;
      slopes[n] = v[n] = kWritten == Lines::kDvByOutput
                             ? ReadAndFetch(y + at + line, count, width)
                             : centered[n] * gain + bias;
      settings[n] = Read(k.slope + j, count);
    });
    EachLane(slopes, settings, [&](float v, float a) KERNELS_INLINED {
      return F::Slope(v, {0, a, b});
    });
    ForEachLine<group()>(width, [&](int n, int64_t line) KERNELS_INLINED {
      const int64_t i = at + line;
      const Vector diff = ReadAndFetch(dy + i, count, width),
                   dv = diff * slopes[n];
      sum += dv;
      dot += dv * centered[n];
      slope_diff += diff * (v[n] > 0 ? 0 : v[n]);
      if (kWritten == Lines::kDx) {
        Write(kSum ? gain * dv : gain * dv - (offset + tilt * centered[n]),
              out + i, count);
      } else if (kWritten != Lines::kNothing) {
        Write(dv, out + i, count);
      }
    });
    if (!kSum) return;
    AddTo(sums[0] + j, sum, count);
    AddTo(sums[1] + j, dot, count);
    // A PReLU's pass never writes dv.
    if (kWritten < Lines::kDv) AddTo(sums[2] + j, slope_diff, count);
  });
}

void LineGradients(const Lines& lines, const void* x, const void* y,
                   const void* dy, Sums sums, Lines::Written written,
                   void* out) {
  WithLanesOf(lines.type, [&](auto type) {
    using T = decltype(type);
    auto* kernel = !sums[0]                ? GradientsAs<T, false, Lines::kDx>
                   : written == Lines::kDx ? GradientsAs<T, true, Lines::kDx>
                   : written == Lines::kDvByOutput
                       ? GradientsAs<T, true, Lines::kDvByOutput>
                       : GradientsAs<T, true, Lines::kNothing>;
    if (written == Lines::kDv) {
      kernels::WithActivation(lines.activation.row, [&](auto f) {
        kernel = GradientsAs<T, true, Lines::kDv, decltype(f)>;
      });
    }
    kernel(lines, x, y, dy, sums, out);
  });
}

}  // namespace
}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_VECTORS_CHANNEL_LINES_HPP_
