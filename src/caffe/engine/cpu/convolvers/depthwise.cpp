// Depthwise convolution, a row of outputs at a time. The input's gradient is
// the same kind of sum over the output's gradient, once for each remainder of a
// column by the stride.

#include <omp.h>

#include <algorithm>
#include <vector>

#include "caffe/engine/convolver.hpp"
#include "caffe/engine/cpu/cpu_device.hpp"
#include "caffe/engine/cpu/vector_kernels.hpp"
#include "caffe/system/host_memory.hpp"
#include "kernels/shares.hpp"

namespace caffe::engine {

using kernels::ShareStart;

namespace {

/// How some columns of a row of the result come from a row of the source.
struct Columns {
  struct Run {
    int column, tap;  ///< Of the first product, for the first output.
    int begin, end;   ///< The steps from that column that lie in the source.
  };

  int first, step, count;  // The result's columns.
  int width = 1, stride = 1, source_step = 1, tap_step = 1;
  std::vector<Run> runs;

  void AddRun(int column, int tap, int source_width) {
    const int span = (count - 1) * stride + width;
    runs.push_back(
        {column, tap,
         static_cast<int>(CeilDiv(std::max(-column, 0), source_step)),
         std::min<int>(CeilDiv(std::max(source_width - column, 0), source_step),
                       span)});
  }
};

bool TakesWholeKernelRows(const ConvShape& s) {
  return s.dilation[1] == 1 && s.kernel[1] <= Correlation::kMostWidth &&
         s.stride[1] <= (s.kernel[1] % 2 ? Correlation::kMostStride : 1);
}

Columns ForwardColumns(const ConvShape& s) {
  Columns columns{0, 1, s.out[1]};
  if (TakesWholeKernelRows(s)) {
    columns.width = s.kernel[1];
    columns.stride = s.stride[1];
  } else {
    columns.source_step = s.stride[1];
  }
  for (int tap = 0; tap < s.kernel[1]; tap += columns.width) {
    columns.AddRun(tap * s.dilation[1] - s.pad[1], tap, s.in[1]);
  }
  return columns;
}

Columns BackwardColumns(const ConvShape& s, int first) {
  const int stride = s.stride[1];
  Columns columns{first, stride,
                  static_cast<int>(CeilDiv(s.in[1] - first, stride))};
  std::vector<int> taps;
  const auto reach = [&](int tap) {
    return first + s.pad[1] - tap * s.dilation[1];
  };
  for (int tap = s.kernel[1]; tap--;) {
    if (reach(tap) % stride == 0) taps.push_back(tap);
  }
  if (TakesWholeKernelRows(s) && !taps.empty()) {
    columns.width = taps.size();
    columns.tap_step = -stride;
    taps.resize(1);
  }
  for (const int tap : taps) columns.AddRun(reach(tap) / stride, tap, s.out[1]);
  return columns;
}

class DepthwiseConvolver : public Convolver {
 public:
  explicit DepthwiseConvolver(const ConvShape& s)
      : s_(s),
        taps_(s.kernel[0] * s.kernel[1]),
        pitch_(CeilDiv(s.groups, Panels::kLine) * Panels::kLine),
        forward_(ForwardColumns(s)) {
    for (int first = 0; first < std::min(s.stride[1], s.in[1]); ++first)
      backward_.push_back(BackwardColumns(s, first));
  }

  void Pack(PackedWeights& weights) override {
    packed_ = weights.In(pitch_, Bytes(),
                         [&](auto* w, float* room) { ByTap(w, room); });
  }

  void Forward(const void* x, const float* w, const float* bias,
               void* y) override {
    float* weights = s_.packed ? packed_ : ByTap(w, HostScratch({Bytes()})[0]);
    ForEachRow(Shares(), [&](int, int64_t image, int row) {
      OutputRow(Kernels().correlate, x, weights, y, image, row,
                {bias, s_.adds, s_.activation});
    });
  }

  void Backward(const void* x, const float* w, const void* dy, void* dx,
                bool adds, float* dw) override {
    const int shares = Shares();
    const std::vector<float*> room =
        HostScratch(std::vector(1 + shares, Bytes()));
    float* weights = ByTap(w, room[shares]);
    for (int i = 0; i < shares; ++i) std::fill_n(room[i], taps_ * pitch_, 0.f);
    // Both gradients read the same rows of dy, so they go through them
    // together.
    ForEachRow(shares, [&](int share, int64_t image, int row) {
      if (dw)
        OutputRow(Kernels().correlate_weights, x, room[share],
                  const_cast<void*>(dy), image, row, {});
      for (int h = ShareStart(s_.in[0], s_.out[0], row);
           dx && h < ShareStart(s_.in[0], s_.out[0], row + 1); ++h) {
        for (const Columns& columns : backward_)
          InputRow(columns, dy, weights, dx, image, h, adds);
      }
    });
    if (!dw) return;
    for (int i = 1; i < shares; ++i)
      AddFloats(taps_ * pitch_, room[i], room[0]);
    TransposeFloats(taps_, s_.groups, room[0], pitch_, weights, taps_);
    AddFloats(s_.weights(), weights, dw);
  }

 private:
  using Kernel = void (*)(const Correlation&);

  size_t Bytes() const { return sizeof(float) * taps_ * pitch_; }
  int Shares() const {
    return s_.images * s_.out_image() < kWorthThreads / 4
               ? 1
               : std::min(omp_get_max_threads(), s_.images * s_.out[0]);
  }

  /// The weights as a row for each tap, with zeros after the last channel.
  float* ByTap(const float* w, float* room) const {
    if (pitch_ > s_.groups) std::fill_n(room, taps_ * pitch_, 0.f);
    TransposeFloats(s_.groups, taps_, w, taps_, room, pitch_);
    return room;
  }

  /// Calls body(share, image, row) for each row of the outputs.
  template <typename Body>
  void ForEachRow(int shares, const Body& body) const {
    const int64_t rows = int64_t{s_.images} * s_.out[0];
    ParallelFor(shares, shares > 1 ? kWorthThreads : 0, [&](int share) {
      for (int64_t i = ShareStart(rows, shares, share);
           i < ShareStart(rows, shares, share + 1); ++i) {
        body(share, i / s_.out[0], i % s_.out[0]);
      }
    });
  }

  void OutputRow(Kernel kernel, const void* x, float* weights, void* y,
                 int64_t image, int row, Finish finish) const {
    Row(kernel, forward_, At(x, s_.type, image * s_.in_image()), s_.in, weights,
        At(y, s_.type, (image * s_.out[0] + row) * s_.out[1] * s_.groups),
        finish, [&](int tap) {
          return row * s_.stride[0] - s_.pad[0] + tap * s_.dilation[0];
        });
  }

  void InputRow(const Columns& columns, const void* dy, float* weights,
                void* dx, int64_t image, int row, bool adds) const {
    Row(Kernels().correlate, columns, At(dy, s_.type, image * s_.out_image()),
        s_.out, weights,
        At(dx, s_.type, (image * s_.in[0] + row) * s_.in[1] * s_.groups),
        {nullptr, adds}, [&](int tap) {
          const int reach = row + s_.pad[0] - tap * s_.dilation[0];
          return reach % s_.stride[0] ? -1 : reach / s_.stride[0];
        });
  }

  /// `source_row` gives the source's row under each row of the kernel.
  template <typename SourceRow>
  void Row(Kernel kernel, const Columns& columns, const void* source, Pair size,
           float* weights, void* result, Finish finish,
           const SourceRow& source_row) const {
    thread_local std::vector<Correlation::Run> runs;
    runs.clear();
    int64_t lowest = 0;
    const int64_t channels = s_.groups;
    for (int i = 0; i < s_.kernel[0]; ++i) {
      const int64_t h = source_row(i);
      if (h < 0 || h >= size[0]) continue;
      lowest = std::max(lowest, h);
      for (const Columns::Run& run : columns.runs) {
        runs.push_back(
            {At(source, s_.type, (h * size[1] + run.column) * channels),
             run.begin, run.end,
             weights + (i * s_.kernel[1] + run.tap) * pitch_});
      }
    }
    // The source moves on by as much as its size is of the result's.
    const int64_t value = SizeOf(s_.type), line = size[1] * channels;
    const int64_t pace =
        &columns == &forward_ ? s_.stride[0] * s_.stride[1] : 1;
    const Ahead next_source{uintptr_t(At(source, s_.type, (lowest + 1) * line)),
                            pace * value};
    const Ahead next_result{uintptr_t(At(result, s_.type,
                                         (columns.step + columns.first) *
                                             columns.count * channels)),
                            value};
    kernel({s_.type,
            s_.groups,
            columns.count,
            columns.width,
            columns.stride,
            columns.source_step * channels,
            columns.step * channels,
            columns.tap_step * pitch_,
            runs.data(),
            static_cast<int>(runs.size()),
            At(result, s_.type, columns.first * channels),
            finish,
            {next_source, next_result}});
  }

  const ConvShape s_;
  const int taps_;
  const int64_t pitch_;
  const Columns forward_;
  std::vector<Columns> backward_;
  float* packed_ = nullptr;
};

}  // namespace

std::unique_ptr<Convolver> MakeDepthwiseConvolver(const ConvShape& shape) {
  return std::make_unique<DepthwiseConvolver>(shape);
}

}  // namespace caffe::engine
