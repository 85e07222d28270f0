// Which convolver takes which shape. The choice rests on the shape and the
// thread count, never on a timing, so that a run repeats bit for bit.

#include <omp.h>

#include <algorithm>

#include "caffe/engine/convolver.hpp"
#include "caffe/engine/cpu/onednn.hpp"

namespace caffe::engine {
namespace {

/// Only oneDNN has kernels for Intel's matrix units.
bool HasMatrixUnit(const ConvShape& s) {
  return s.type == Type::kBfloat && CpuHas(dnnl::cpu_isa::avx512_core_amx);
}

bool Lowers(const ConvShape& s) {
  const bool pointwise = s.kernel == Pair{1, 1} && s.pad == Pair{0, 0};
  // Here oneDNN 2.6 gets the input's gradient wrong.
  if (pointwise && s.type == Type::kBfloat && s.out_channels / s.groups % 2)
    return true;
  if (HasMatrixUnit(s)) return false;
  if (pointwise) return std::min(s.in_channels, s.out_channels) >= 4 * s.groups;
  // oneDNN's direct kernels go along a row, so short rows leave them idle.
  const bool narrow = s.out[1] <= 7 && s.out[0] <= 16;
  // With a stride its gradients are slow, and the patches overlap little.
  const int64_t patches =
      int64_t{s.out[0]} * s.out[1] * s.kernel[0] * s.kernel[1] * s.in_channels;
  const bool sparse =
      !s.packed && patches <= std::min<int64_t>(3 * s.in_image(), 1 << 21);
  return s.groups == 1 && s.in_channels >= 64 && (narrow || sparse);
}

}  // namespace

std::unique_ptr<Convolver> MakeCpuConvolver(const ConvShape& shape) {
  const int threads = omp_get_max_threads();
  const int slices = std::min(threads, shape.images);
  const int images = CeilDiv(shape.images, slices);
  // Threads that meet for some microseconds of work gain nothing.
  const int64_t products =
      shape.weights() * shape.images * shape.out[0] * shape.out[1];
  if (threads > 1 && products < kWorthProducts) {
    return MakeSlicedConvolver(shape, 1, MakeCpuConvolver);
  }
  if (!HasMatrixUnit(shape) && WinogradSpeedup(shape) > 1)
    return MakeWinogradConvolver(shape);
  const ConvolverMaker make =
      Lowers(shape) ? MakeGemmConvolver : MakeDirectConvolver;
  // Below 1 when the batch is too small or too uneven to fill the threads.
  const double busy = 1.0 * shape.images / images / threads;
  // Each slice reads all the weights and keeps a gradient of its own, which
  // takes many pixels to repay. Otherwise oneDNN shares out the work.
  const int64_t pixels = int64_t{images} * shape.out[0] * shape.out[1];
  if (threads == 1 || busy < 0.85 || pixels < 512) return make(shape);
  return MakeSlicedConvolver(shape, slices, make);
}

}  // namespace caffe::engine
