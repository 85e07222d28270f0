#ifndef CAFFE_ENGINE_CPU_CPU_DEVICE_HPP_
#define CAFFE_ENGINE_CPU_CPU_DEVICE_HPP_

#include "caffe/engine/device.hpp"

namespace caffe::engine {

/// Device::Map, which a convolver may need too.
void MapOnCpu(ChannelLayout layout, const ChannelMap& map, const void* x,
              const void* addend, void* y);

/// The Device for OpenMP's threads. Each takes the same share of the batch in
/// every kernel, and so finds its images in its own cache.
class CpuDevice final : public Device {
 public:
  using Device::Device;

  bool has_bfloat() const override;
  bool packs_weights() const override { return true; }
  /// That costs little more than fetching the result from memory.
  bool recomputes_maps() const override { return true; }
  bool CanConvolve(const ConvShape&) override { return true; }
  std::unique_ptr<Convolver> MakeConvolver(const ConvShape& shape) override {
    return MakeCpuConvolver(shape);
  }
  void Transpose(Transposition shape, const void* from, void* to) override;
  void CopyRows(Type type, int rows, int width, const void* from,
                int from_pitch, void* to, int to_pitch) override;
  void BatchStatistics(ChannelLayout layout, const void* x, float* mean,
                       float* variance, RunningStatistics stored) override;
  void ReadStatistics(int channels, const float* means, const float* variances,
                      const float* weight, float* mean,
                      float* variance) override;
  void Map(ChannelLayout layout, const ChannelMap& map, const void* x,
           const void* addend, void* y) override {
    MapOnCpu(layout, map, x, addend, y);
  }
  void MapBackward(ChannelLayout layout, const ChannelMap& map, bool measured,
                   const void* x, const void* dy, ChannelDiffs diffs) override;
  void PoolingForward(const PoolingShape& shape, const void* x, void* y,
                      Argmax* argmax) override;
  void PoolingBackward(const PoolingShape& shape, const void* dy,
                       const Argmax* argmax, void* dx) override;
};

// For the convolvers. These run on the calling thread.

/// Transposes one matrix, whose rows are `from_pitch` apart.
void TransposeFloats(int rows, int columns, const float* from,
                     int64_t from_pitch, float* to, int64_t to_pitch);
void AddFloats(int64_t count, const float* term, float* sum);
/// Adds the transpose of a dense matrix.
void AddTransposed(int rows, int columns, const float* term, float* sum);
void RoundFloats(int count, const float* from, Bfloat* to);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_CPU_DEVICE_HPP_
