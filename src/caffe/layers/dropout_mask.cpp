#include "caffe/layers/dropout_mask.hpp"

#include "caffe/step_rules.hpp"
#include "kernels/compiler.hpp"
#include "kernels/parallel.hpp"
#include "kernels/step_kernels.hpp"

namespace caffe {

KERNELS_SIMD_CLONES void DrawMaskPiece(kernels::DropoutMask mask, int64_t start,
                                       int size, unsigned* out) {
#pragma omp simd
  for (int64_t i = start; i < start + size; ++i) out[i] = mask.Keeps(i);
}

void DrawDropoutMask(const LayerParameter& layer, const Step& step,
                     Blob<unsigned>* mask) {
  const uint64_t share = uint64_t{1} * step.pass * step.ranks + step.rank;
  const kernels::DropoutMask draws{
      Random(LayerKey(layer, step), step.iteration), share * mask->count(),
      layer.dropout_param().dropout_ratio()};
#ifndef CPU_ONLY
  if (Caffe::mode() == Caffe::GPU) {
    return DrawOnGpu(draws, mask->count(), mask->mutable_gpu_data());
  }
#endif
  unsigned* out = mask->mutable_cpu_data();
  kernels::ForEachPiece(mask->count(), [&](int64_t start, int size) {
    DrawMaskPiece(draws, start, size, out);
  });
}

}  // namespace caffe
