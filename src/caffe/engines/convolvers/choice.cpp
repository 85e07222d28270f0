// Which convolver takes which shape. The choice rests on the shape and the
// thread count, never on a timing, so that a run repeats bit for bit.

#include <omp.h>

#include <algorithm>

#include "caffe/engines/convolver.hpp"
#include "caffe/engines/onednn.hpp"

namespace caffe::engines {

std::unique_ptr<Convolver> MakeCpuConvolver(const ConvShape& shape) {
  const int threads = omp_get_max_threads();
  const int slices = std::min(threads, shape.images);
  const int images = CeilDiv(shape.images, slices);
  // Threads that meet for some microseconds of work gain nothing.
  const int64_t products =
      shape.weights() * shape.images * shape.out[0] * shape.out[1];
  if (threads > 1 && products < 16 * kWorthThreads) {
    return MakeSlicedConvolver(shape, 1, MakeCpuConvolver);
  }
  // Winograd's products stay in float: its transforms magnify rounding.
  const double rival = shape.type == Type::kFloat               ? 1
                       : CpuHas(dnnl::cpu_isa::avx512_core_amx) ? 8
                                                                : 1.5;
  if (WinogradSpeedup(shape) > rival) return MakeWinogradConvolver(shape);
  const bool pointwise =
      shape.kernel == Pair{1, 1} && shape.pad == Pair{0, 0} &&
      std::min(shape.in_channels, shape.out_channels) >= 4 * shape.groups;
  // oneDNN's direct kernels go along a row, so short rows leave them idle.
  const bool narrow = shape.out[1] <= 6 && shape.out[0] <= 16 &&
                      shape.groups == 1 && shape.in_channels >= 64 &&
                      shape.type == Type::kFloat;
  const ConvolverMaker make = (pointwise || narrow) && !shape.packed
                                  ? MakeLoweredConvolver
                                  : MakeDirectConvolver;
  // Below 1 when the batch is too small or too uneven to fill the threads.
  const double busy = 1.0 * shape.images / images / threads;
  // Each slice reads all the weights and keeps a gradient of its own, which
  // takes many pixels to repay. Otherwise oneDNN shares out the work.
  const int64_t pixels = int64_t{images} * shape.out[0] * shape.out[1];
  if (threads == 1 || busy < 0.85 || pixels < 512) return make(shape);
  return MakeSlicedConvolver(shape, slices, make);
}

}  // namespace caffe::engines
