// The Device for CUDA. Nothing here waits for the card.

#include <cuda_runtime.h>

#include <algorithm>
#include <cfloat>
#include <vector>

#include "caffe/engine/gpu/card.hpp"
#include "caffe/engine/gpu/cudnn_convolver.hpp"
#include "caffe/engine/gpu/gpu_queue.hpp"
#include "channel_kernels.cuh"
#include "kernels/launch.cuh"

namespace caffe::engine {
namespace {

// Blobs hold under 2^31 values, and a grid of these has under 2^31 threads.
#define FOR_EACH_VALUE(i, count)                                    \
  for (unsigned i = blockIdx.x * kThreads + threadIdx.x; i < count; \
       i += gridDim.x * kThreads)

template <typename From, typename To>
__global__ void TransposeValues(Transposition s, const From* __restrict__ from,
                                To* __restrict__ to) {
  const unsigned area = s.rows * s.columns;
  FOR_EACH_VALUE(i, s.matrices * area) {
    const unsigned at = i % area;
    const float value =
        Load(from[i - at + at % s.rows * s.columns + at / s.rows]);
    Store(s.adds ? Load(to[i]) + value : value, to[i]);
  }
}

template <typename T>
__global__ void CopyValues(unsigned rows, unsigned width,
                           const T* __restrict__ from, unsigned from_pitch,
                           T* __restrict__ to, unsigned to_pitch) {
  FOR_EACH_VALUE(i, rows * width) {
    to[i / width * to_pitch + i % width] =
        from[i / width * from_pitch + i % width];
  }
}

/// Value number `index` of images of this size, with the channels last.
struct Position {
  __device__ Position(unsigned index, unsigned height, unsigned width,
                      unsigned channels)
      : c(index % channels),
        w(index / channels % width),
        h(index / channels / width % height),
        image(index / channels / width / height) {}

  int c, w, h, image;
};

template <typename T>
__global__ void PoolWindows(PoolingShape s, unsigned outputs,
                            const T* __restrict__ x, T* __restrict__ y,
                            Argmax* __restrict__ argmax) {
  const bool maximum = s.kind == PoolingShape::kMaximum;
  FOR_EACH_VALUE(i, outputs) {
    const Position p(i, s.rows.out, s.columns.out, s.channels);
    const Range rows = s.rows.Inputs(p.h), columns = s.columns.Inputs(p.w);
    const bool empty = rows.begin >= rows.end || columns.begin >= columns.end;
    float result = maximum && !empty ? -FLT_MAX : 0;
    int winner = kNoArgmax;
    for (int h = rows.begin; h < rows.end; ++h) {
      for (int w = columns.begin; w < columns.end; ++w) {
        const float value =
            Load(x[((p.image * s.rows.in + h) * s.columns.in + w) * s.channels +
                   p.c]);
        if (!maximum) {
          result += value;
        } else if (value > result) {
          result = value;
          winner = s.Place(p.h, p.w, h, w);
        }
      }
    }
    Store(maximum ? result : result * s.Share(p.h, p.w), y[i]);
    if (argmax) argmax[i] = winner;
  }
}

template <typename T>
__global__ void GatherWindows(PoolingShape s, unsigned inputs,
                              const T* __restrict__ dy,
                              const Argmax* __restrict__ argmax,
                              T* __restrict__ dx) {
  FOR_EACH_VALUE(k, inputs) {
    const Position p(k, s.rows.in, s.columns.in, s.channels);
    const Range rows = s.rows.Outputs(p.h), columns = s.columns.Outputs(p.w);
    float sum = 0;
    for (int i = rows.begin; i < rows.end; ++i) {
      for (int j = columns.begin; j < columns.end; ++j) {
        const int at =
            ((p.image * s.rows.out + i) * s.columns.out + j) * s.channels + p.c;
        if (s.kind == PoolingShape::kAverage) {
          sum += Load(dy[at]) * s.Share(i, j);
        } else if (argmax[at] == s.Place(i, j, p.h, p.w)) {
          sum += Load(dy[at]);
        }
      }
    }
    Store(sum, dx[k]);
  }
}

#undef FOR_EACH_VALUE

dim3 GridFor(int64_t count) {
  return dim3(std::clamp<int64_t>(CeilDiv(count, kThreads), 1, 1 << 20));
}

/// Enough to fill a card.
constexpr int kManyBlocks = 4096;

/// Some values for each thread, and never a block with none.
dim3 GridFor(ChannelLayout layout, bool sums) {
  const int lanes = LanesOf(layout), groups = CeilDiv(layout.channels, lanes);
  const int each =
      sums ? 32 : 8;  // A sum's barriers need more work to hide them.
  const int64_t parts = std::min<int64_t>(
      int64_t{layout.outer} * lanes / (each * kThreads), kManyBlocks / groups);
  return dim3(groups, std::clamp<int64_t>(parts, 1, sums ? 512 : kManyBlocks));
}

/// So that an argument takes its parameter's type, before it becomes a key.
template <typename T>
using Exactly = std::enable_if_t<true, T>;

class CudaDevice : public Device {
 public:
  explicit CudaDevice(bool graphs)
      : Device([this](size_t size) {
          // Held work may use a chunk that the pool has dropped, so a chunk
          // lives until that work is on the stream, and no longer.
          Submit();
          return Memory(chunks_.emplace_back(AllocateOnCard(size)));
        }),
        queue_(graphs) {}

  bool has_bfloat() const override { return CardHasBfloat(); }
  bool packs_weights() const override { return false; }
  bool recomputes_maps() const override { return false; }

  void Submit() override {
    queue_.Submit();
    chunks_.remove_if(
        [](const Memory& chunk) { return chunk.use_count() == 1; });
  }
  void Discard() override { queue_.Discard(); }

  bool CanConvolve(const ConvShape& shape) override {
    return cudnn_->CanConvolve(shape);
  }
  std::unique_ptr<Convolver> MakeConvolver(const ConvShape& shape) override {
    return cudnn_->MakeConvolver(shape);
  }

  void Transpose(Transposition s, const void* from, void* to) override {
    WithType(s.from, [&](auto source) {
      WithType(s.to, [&](auto target) {
        using From = decltype(source);
        using To = decltype(target);
        Push(TransposeValues<From, To>,
             GridFor(int64_t{s.matrices} * s.rows * s.columns), s,
             static_cast<const From*>(from), static_cast<To*>(to));
      });
    });
  }

  void CopyRows(Type type, int rows, int width, const void* from,
                int from_pitch, void* to, int to_pitch) override {
    WithType(type, [&](auto value) {
      using T = decltype(value);
      Push(CopyValues<T>, GridFor(int64_t{rows} * width), rows, width,
           static_cast<const T*>(from), from_pitch, static_cast<T*>(to),
           to_pitch);
    });
  }

  void BatchStatistics(ChannelLayout layout, const void* x, float* mean,
                       float* variance, RunningStatistics stored) override {
    const dim3 grid = GridFor(layout, true);
    BlockMoments* parts = Parts<BlockMoments>(layout, grid);
    WithType(layout.type, [&](auto value) {
      using T = decltype(value);
      Push(MeasureChannels<T>, grid, layout, static_cast<const T*>(x), parts,
           Counters(), mean, variance, stored);
    });
  }

  void ReadStatistics(int channels, const float* means, const float* variances,
                      const float* weight, float* mean,
                      float* variance) override {
    Push(DivideStatistics, GridFor(channels), channels, means, variances,
         weight, mean, variance);
  }

  void Map(ChannelLayout layout, const ChannelMap& map, const void* x,
           const void* addend, void* y) override {
    WithType(layout.type, [&](auto value) {
      using T = decltype(value);
      Push(MapValues<T>, GridFor(layout, false), layout, map,
           static_cast<const T*>(x), static_cast<const T*>(addend),
           static_cast<T*>(y));
    });
  }

  void MapBackward(ChannelLayout layout, const ChannelMap& map, bool measured,
                   const void* x, const void* dy, ChannelDiffs diffs) override {
    WithType(layout.type, [&](auto value) {
      using T = decltype(value);
      const T *in = static_cast<const T*>(x), *diff = static_cast<const T*>(dy);
      GradientSums* parts = nullptr;
      if (measured || diffs.scale || diffs.bias || diffs.slopes || diffs.v) {
        const dim3 grid = GridFor(layout, true);
        parts = Parts<GradientSums>(layout, grid);
        Push(SumGradients<T>, grid, layout, map, in, diff, diffs, parts,
             Counters());
      }
      if (!diffs.x) return;
      ChannelMap rest = map;
      if (diffs.v) rest.activation = {}, diff = static_cast<const T*>(diffs.v);
      Push(InputGradients<T>, GridFor(layout, false), layout, rest,
           measured ? parts : nullptr, in, diff, static_cast<T*>(diffs.x));
    });
  }

  void PoolingForward(const PoolingShape& s, const void* x, void* y,
                      Argmax* argmax) override {
    const int outputs = s.images * s.rows.out * s.columns.out * s.channels;
    WithType(s.type, [&](auto value) {
      using T = decltype(value);
      Push(PoolWindows<T>, GridFor(outputs), s, outputs,
           static_cast<const T*>(x), static_cast<T*>(y), argmax);
    });
  }

  void PoolingBackward(const PoolingShape& s, const void* dy,
                       const Argmax* argmax, void* dx) override {
    const int inputs = s.images * s.rows.in * s.columns.in * s.channels;
    WithType(s.type, [&](auto value) {
      using T = decltype(value);
      Push(GatherWindows<T>, GridFor(inputs), s, inputs,
           static_cast<const T*>(dy), argmax, static_cast<T*>(dx));
    });
  }

 private:
  template <typename... Parameters>
  void Push(void (*kernel)(Parameters...), dim3 grid,
            Exactly<Parameters>... arguments) {
    queue_.Push(
        [=](cudaStream_t stream) {
          kernels::cuda::LaunchOn(stream, kernel, grid, kThreads, arguments...);
        },
        kernel, arguments...);
  }

  /// Good until the pool next lends, since later work runs after this.
  template <typename T>
  T* Parts(ChannelLayout layout, dim3 grid) {
    return static_cast<T*>(
        pool.Borrow(sizeof(T) * layout.channels * grid.y).get());
  }

  /// For Walk::LeaveLast.
  unsigned* Counters() {
    if (!counters_) {
      const size_t size = kManyBlocks * sizeof(unsigned);
      counters_ = AllocateOnCard(size);
      kernels::cuda::Check(cudaMemsetAsync(counters_.get(), 0, size));
    }
    return static_cast<unsigned*>(counters_.get());
  }

  GpuQueue queue_;
  std::list<Memory> chunks_;
  Memory counters_;
  std::unique_ptr<Cudnn> cudnn_ = MakeCudnn(*this, queue_);
};

}  // namespace

std::unique_ptr<Device> MakeGpuDevice(bool graphs) {
  return std::make_unique<CudaDevice>(graphs);
}

}  // namespace caffe::engine
