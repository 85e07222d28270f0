// Which convolver takes which shape. The choice rests on the shape and the
// thread count, never on a timing, so that a run repeats bit for bit.

#include <omp.h>

#include <algorithm>

#include "caffe/engine/convolver.hpp"
#include "caffe/engine/cpu/onednn.hpp"
#include "caffe/engine/settings.hpp"

namespace caffe::engine {
namespace {

/// Only oneDNN has kernels for Intel's matrix units. Ours are tuned on AMD's
/// processors, so a setting lets anyone compare the two.
bool PrefersOneDnn(const ConvShape& s) {
  return ChosenEngine() == Engine::kOneDnn ||
         (s.type == Type::kBfloat && CpuHas(dnnl::cpu_isa::avx512_core_amx));
}

/// The only place that sends work to oneDNN's convolution. Version 2.6 crashes
/// or gives wrong gradients with dilation, with padding that is wide for the
/// kernel or the image, on 1 x 1 kernels with an odd number of outputs, and
/// without AVX2. So it gets only the plain shapes of common nets, of which
/// `make test-random` compares thousands with Caffe's.
bool OneDnnIsTrusted(const ConvShape& s) {
  for (int i = 0; i < 2; ++i) {
    if (s.dilation[i] > 1 || 2 * s.pad[i] > s.kernel[i] || s.kernel[i] > 11 ||
        s.stride[i] > std::min(s.kernel[i] + 1, 4) ||
        s.in[i] < std::max(s.kernel[i], s.stride[i])) {
      return false;
    }
  }
  const int in = s.in_channels / s.groups, out = s.out_channels / s.groups;
  return CpuHas(dnnl::cpu_isa::avx2) && out % 2 == 0 &&
         (s.groups == 1 || (in % 2 == 0));
}

bool GemmIsFaster(const ConvShape& s) {
  if (PrefersOneDnn(s)) return false;
  if (s.kernel == Pair{1, 1}) return true;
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
  if (shape.groups == shape.in_channels && shape.groups == shape.out_channels) {
    return MakeDepthwiseConvolver(shape);
  }
  if (!PrefersOneDnn(shape) && WinogradSpeedup(shape) > 1)
    return MakeWinogradConvolver(shape);
  const ConvolverMaker make = OneDnnIsTrusted(shape) && !GemmIsFaster(shape)
                                  ? MakeOneDnnConvolver
                                  : MakeGemmConvolver;
  // Below 1 when the batch is too small or too uneven to fill the threads.
  const double busy = 1.0 * shape.images / images / threads;
  // Each slice reads all the weights and keeps a gradient of its own, which
  // takes many pixels to repay. Otherwise oneDNN shares out the work.
  const int64_t pixels = int64_t{images} * shape.out[0] * shape.out[1];
  if (threads == 1 || busy < 0.85 || pixels < 512) return make(shape);
  return MakeSlicedConvolver(shape, slices, make);
}

}  // namespace caffe::engine
