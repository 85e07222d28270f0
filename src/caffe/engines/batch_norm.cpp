#include <cmath>

#include "caffe/engines/layers.hpp"
#include "caffe/util/simd.hpp"

namespace caffe::engines {
namespace {

/// Sums x, then its squared distances from the slice's own mean, since
/// E(x^2) - E(x)^2 cancels. The second pass finds the tile in the cache.
CAFFE_SIMD_CLONES void Moments(const Tile& tile, const float* x,
                               ChannelSums* sums, ChannelSums* scatters) {
  Lanes sum{}, mean, scatter{};
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) sum[j] += x[row.start + j];
  }
  tile.Fold(sum, sums);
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

void Measure(ChannelLayout layout, const float* x, float* means,
             float* variances) {
  ChannelSums sums(layout), scatters(layout);
  ForEachTile(layout, Moments, x, &sums, &scatters);
  for (int c = 0; c < layout.channels; ++c)
    means[c] = sums.total(c) / layout.per_channel();
  for (int slice = 0; slice < layout.slices(); ++slice) {
    const double n =
        1.0 * layout.inner *
        (layout.first_image(slice + 1) - layout.first_image(slice));
    for (int c = 0; c < layout.channels; ++c) {
      const double offset = sums.part(slice, c) / n - means[c];
      scatters.part(slice, c) += n * offset * offset;
    }
  }
  for (int c = 0; c < layout.channels; ++c)
    variances[c] = scatters.total(c) / layout.per_channel();
}

/// y = (x - mean) / sqrt(variance + eps). `means` and `copy` may be null.
CAFFE_SIMD_CLONES void Normalize(const Tile& tile, const float* means,
                                 const float* variances, float eps,
                                 const float* x, float* y, float* copy) {
  Lanes mean, scale;
  tile.Spread(mean, [&](int c) { return means ? means[c] : 0; });
  tile.Spread(scale, [&](int c) { return 1 / std::sqrt(variances[c] + eps); });
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      const float value = (x[row.start + j] - mean[j]) * scale[j];
      y[row.start + j] = value;
      if (copy) copy[row.start + j] = value;
    }
  }
}

CAFFE_SIMD_CLONES void GradientSums(const Tile& tile, const float* y,
                                    const float* dy, ChannelSums* sums,
                                    ChannelSums* dots) {
  Lanes sum{}, dot{};
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      sum[j] += dy[row.start + j];
      dot[j] += dy[row.start + j] * y[row.start + j];
    }
  }
  tile.Fold(sum, sums);
  tile.Fold(dot, dots);
}

/// dx = (dy - mean(dy) - mean(dy y) y) / sqrt(variance + eps), means over n.
CAFFE_SIMD_CLONES void Gradient(const Tile& tile, const ChannelSums& sums,
                                const ChannelSums& dots, int64_t n,
                                const float* variances, float eps,
                                const float* y, const float* dy, float* dx) {
  Lanes mean, dot, scale;
  tile.Spread(mean, [&](int c) { return sums.total(c) / n; });
  tile.Spread(dot, [&](int c) { return dots.total(c) / n; });
  tile.Spread(scale, [&](int c) { return 1 / std::sqrt(variances[c] + eps); });
  for (int r = 0; r < tile.rows(); ++r) {
    const Tile::Row row = tile.row(r);
#pragma omp simd
    for (int j = 0; j < row.size; ++j) {
      const int64_t i = row.start + j;
      dx[i] = (dy[i] - mean[j] - dot[j] * y[i]) * scale[j];
    }
  }
}

}  // namespace

void BatchNorm::Forward_cpu(const Blobs& bottom, const Blobs& top) {
  const ChannelLayout layout = ChannelsOf(*bottom[0]);
  const float* x = bottom[0]->cpu_data();
  float* y = top[0]->mutable_cpu_data();
  float* means = mean_.mutable_cpu_data();
  float* variances = variance_.mutable_cpu_data();
  // Caffe stores decayed sums of the statistics, and their total weight.
  const float weight = blobs_[2]->cpu_data()[0];
  if (use_global_stats_) {
    const float factor = weight == 0 ? 0 : 1 / weight;
    caffe_cpu_scale(channels_, factor, blobs_[0]->cpu_data(), means);
    caffe_cpu_scale(channels_, factor, blobs_[1]->cpu_data(), variances);
    ForEachTile(layout, Normalize, means, variances, eps_, x, y, nullptr);
    return;
  }
  Measure(layout, x, means, variances);
  // A later in-place layer may overwrite the top, which Backward needs.
  ForEachTile(layout, Normalize, means, variances, eps_, x, y,
              x_norm_.mutable_cpu_data());
  const float decay = moving_average_fraction_;
  const float n = layout.per_channel();
  caffe_cpu_axpby(channels_, 1.f, means, decay, blobs_[0]->mutable_cpu_data());
  caffe_cpu_axpby(channels_, n > 1 ? n / (n - 1) : 1.f, variances, decay,
                  blobs_[1]->mutable_cpu_data());
  blobs_[2]->mutable_cpu_data()[0] = weight * decay + 1;
}

void BatchNorm::Backward_cpu(const Blobs& top, const Flags& propagate_down,
                             const Blobs& bottom) {
  if (!propagate_down[0]) return;
  const ChannelLayout layout = ChannelsOf(*bottom[0]);
  const float *variances = variance_.cpu_data(), *dy = top[0]->cpu_diff();
  float* dx = bottom[0]->mutable_cpu_diff();
  if (use_global_stats_) {
    ForEachTile(layout, Normalize, nullptr, variances, eps_, dy, dx, nullptr);
    return;
  }
  ChannelSums sums(layout), dots(layout);
  ForEachTile(layout, GradientSums, x_norm_.cpu_data(), dy, &sums, &dots);
  ForEachTile(layout, Gradient, sums, dots, layout.per_channel(), variances,
              eps_, x_norm_.cpu_data(), dy, dx);
}

}  // namespace caffe::engines
