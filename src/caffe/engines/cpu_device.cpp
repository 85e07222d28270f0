#include <cmath>

#include "caffe/engines/channel_tiles.hpp"
#include "caffe/engines/device.hpp"
#include "caffe/util/simd.hpp"

namespace caffe::engines {
namespace {

CAFFE_INLINE float At(const float* values, int c, float otherwise) {
  return values ? values[c] : otherwise;
}

CAFFE_INLINE float InverseDeviation(const ChannelMap& map, int c) {
  return map.variance ? 1 / std::sqrt(map.variance[c] + map.eps) : 1;
}

CAFFE_SIMD_CLONES void Sum(const Tile& tile, const float* x,
                           ChannelSums* sums) {
  Lanes sum{};
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) sum[j] += x[row.start + j];
  }
  tile.Fold(sum, sums);
}

/// Sums x, then its squared distances from the slice's own mean, since
/// E(x^2) - E(x)^2 cancels. The second pass finds the tile in the cache.
CAFFE_SIMD_CLONES void Moments(const Tile& tile, const float* x,
                               ChannelSums* sums, ChannelSums* scatters) {
  Sum(tile, x, sums);
  Lanes mean, scatter{};
  tile.Spread(mean, [&](int c) {
    return sums->part(tile.slice(), c) / tile.per_channel();
  });
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      const float offset = x[row.start + j] - mean[j];
      scatter[j] += offset * offset;
    }
  }
  tile.Fold(scatter, scatters);
}

CAFFE_SIMD_CLONES void MapTile(const Tile& tile, const ChannelMap& map,
                               const float* x, float* z, float* y) {
  Lanes mean, gain, scale, bias;
  tile.Spread(mean, [&](int c) { return At(map.mean, c, 0); });
  tile.Spread(gain, [&](int c) { return InverseDeviation(map, c); });
  tile.Spread(scale, [&](int c) { return At(map.scale, c, 1); });
  tile.Spread(bias, [&](int c) { return At(map.bias, c, 0); });
  const float slope = map.slope;
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      const float normal = (x[row.start + j] - mean[j]) * gain[j];
      if (z) z[row.start + j] = normal;
      y[row.start + j] = Rectified(scale[j] * normal + bias[j], slope);
    }
  }
}

/// The gradient at v.
CAFFE_INLINE float Gated(float dy, float v, float slope) {
  return v > 0 ? dy : dy * slope;
}

/// Sums dv and dv z.
CAFFE_SIMD_CLONES void SumGradients(const Tile& tile, const ChannelMap& map,
                                    const float* z, const float* dy,
                                    ChannelSums* sums, ChannelSums* dots) {
  Lanes scale, bias, sum{}, dot{};
  tile.Spread(scale, [&](int c) { return At(map.scale, c, 1); });
  tile.Spread(bias, [&](int c) { return At(map.bias, c, 0); });
  const float slope = map.slope;
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      const int64_t i = row.start + j;
      const float dv = Gated(dy[i], scale[j] * z[i] + bias[j], slope);
      sum[j] += dv;
      dot[j] += dv * z[i];
    }
  }
  tile.Fold(sum, sums);
  tile.Fold(dot, dots);
}

/// dx = (dv - share (sum dv + z sum dv z)) scale / sqrt(variance + eps)
CAFFE_SIMD_CLONES void InputGradient(const Tile& tile, const ChannelMap& map,
                                     const ChannelSums& sums,
                                     const ChannelSums& dots, double share,
                                     const float* z, const float* dy,
                                     float* dx) {
  Lanes scale, bias, gain, sum, dot;
  tile.Spread(scale, [&](int c) { return At(map.scale, c, 1); });
  tile.Spread(bias, [&](int c) { return At(map.bias, c, 0); });
  tile.Spread(gain, [&](int c) {
    return At(map.scale, c, 1) * InverseDeviation(map, c);
  });
  tile.Spread(sum, [&](int c) { return share ? share * sums.total(c) : 0; });
  tile.Spread(dot, [&](int c) { return share ? share * dots.total(c) : 0; });
  const float slope = map.slope;
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      const int64_t i = row.start + j;
      const float normal = z ? z[i] : 0;
      const float dv = Gated(dy[i], scale[j] * normal + bias[j], slope);
      dx[i] = (dv - sum[j] - dot[j] * normal) * gain[j];
    }
  }
}

CAFFE_SIMD_CLONES void UpdatePiece(const SgdUpdate u, int64_t at, int size) {
#pragma omp simd
  for (int64_t i = at; i < at + size; ++i) {
    // Without decay an infinite weight, such as a mask's, must stay out of it.
    const float pull = u.decay != 0 ? u.decay * u.data[i] : 0;
    const float step =
        u.momentum * u.history[i] + u.rate * (u.diff_scale * u.diff[i] + pull);
    u.history[i] = u.diff[i] = step;
    u.data[i] -= step;
  }
}

class OpenMpDevice : public Device {
 public:
  std::unique_ptr<Convolver> MakeConvolver(
      const ConvShape& shape) const override {
    return MakeCpuConvolver(shape);
  }

  void Measure(ChannelLayout layout, const float* x, float* mean,
               float* variance, StoredStatistics stored) const override {
    ChannelSums sums(layout), scatters(layout);
    ForEachTile(layout, Moments, x, &sums, &scatters);
    const Slices slices(layout);
    const double n = layout.per_channel();
    for (int c = 0; c < layout.channels; ++c) {
      const double average = sums.total(c) / n;
      double scatter = scatters.total(c);
      for (int slice = 0; slice < slices.count; ++slice) {
        const double size = 1.0 * slices.images(slice) * layout.inner;
        const double offset = sums.part(slice, c) / size - average;
        scatter += size * offset * offset;
      }
      mean[c] = average;
      variance[c] = scatter / n;
      stored.mean[c] = stored.decay * stored.mean[c] + average;
      stored.variance[c] =
          stored.decay * stored.variance[c] + scatter / std::max(n - 1, 1.0);
    }
    *stored.weight = stored.decay * *stored.weight + 1;
  }

  void Average(int count, const float* sum, const float* weight,
               float* mean) const override {
    const float factor = *weight == 0 ? 0 : 1 / *weight;
    for (int i = 0; i < count; ++i) mean[i] = factor * sum[i];
  }

  void Map(ChannelLayout layout, const ChannelMap& map, const float* x,
           float* z, float* y) const override {
    ForEachTile(layout, MapTile, map, x, z, y);
  }

  void MapBackward(ChannelLayout layout, const ChannelMap& map, bool measured,
                   const float* z, const float* dy,
                   ChannelDiffs diffs) const override {
    ChannelSums sums(layout), dots(layout);
    if (z && (measured || diffs.scale || diffs.bias)) {
      ForEachTile(layout, SumGradients, map, z, dy, &sums, &dots);
    } else if (diffs.bias) {
      ForEachTile(layout, Sum, dy, &sums);
    }
    if (diffs.scale) dots.AddTo(diffs.scale);
    if (diffs.bias) sums.AddTo(diffs.bias);
    if (!diffs.x) return;
    const double share = measured ? 1.0 / layout.per_channel() : 0;
    ForEachTile(layout, InputGradient, map, sums, dots, share, z, dy, diffs.x);
  }

  void Update(const std::vector<SgdUpdate>& updates) const override {
    for (const SgdUpdate& update : updates) {
      ForEachPiece(update.count, [&](int64_t at, int size) {
        UpdatePiece(update, at, size);
      });
    }
  }
};

}  // namespace

const Device& CpuDevice() {
  static const OpenMpDevice device;
  return device;
}

}  // namespace caffe::engines
