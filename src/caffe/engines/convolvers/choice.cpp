// Which convolver takes which shape. The choice rests on the shape and the
// thread count, never on a timing, so that a run repeats bit for bit.

#include <omp.h>

#include <algorithm>

#include "caffe/engines/convolver.hpp"
#include "caffe/engines/parallel.hpp"

namespace caffe::engines {

std::unique_ptr<Convolver> MakeCpuConvolver(const ConvShape& shape) {
  using Pair = ConvShape::Pair;
  const int threads = omp_get_max_threads();
  const int slices = std::min(threads, shape.images);
  ConvShape slice = shape;
  slice.images = CeilDiv(shape.images, slices);
  // Below 1 when the batch is too small or too uneven to fill the threads.
  const double busy = 1.0 * shape.images / slice.images / threads;
  if (WinogradSpeedup(slice) * busy > 1) {
    return MakeSlicedConvolver(shape, slices, MakeWinogradConvolver);
  }
  const int64_t pixels = int64_t{shape.out[0]} * shape.out[1];
  const bool pointwise = shape.kernel == Pair{1, 1} &&
                         shape.pad == Pair{0, 0} && shape.groups == 1 &&
                         (pixels >= 32 || shape.images == 1);
  const ConvolverMaker make =
      pointwise ? MakePointwiseConvolver : MakeDirectConvolver;
  // Each slice reads all the weights and keeps a gradient of its own, which
  // takes many pixels to repay. Otherwise oneDNN shares out the work.
  if (busy < 0.85 || slice.images * pixels < 512) return make(shape);
  return MakeSlicedConvolver(shape, slices, make);
}

}  // namespace caffe::engines
