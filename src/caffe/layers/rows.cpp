#include "caffe/layers/rows.hpp"

#include <type_traits>

#include "caffe/layers/labels.hpp"
#include "caffe/util/math_functions.hpp"
#include "kernels/parallel.hpp"
#include "kernels/sgemm.hpp"

namespace caffe::rows {

template <typename T>
void Copy(int count, const T* from, T* to) {
  if (OnGpu() || from == to) return caffe_copy(count, from, to);
  kernels::ForEachPiece(count, [&](int64_t start, int size) {
    std::copy_n(from + start, size, to + start);
  });
}

template <typename T>
void Multiply(bool flip_a, bool flip_b, int m, int n, int k, const T* a,
              const T* b, T* c) {
  const auto op = [](bool flip) { return flip ? CblasTrans : CblasNoTrans; };
#ifndef CPU_ONLY
  if (OnGpu()) {
    return caffe_gpu_gemm<T>(op(flip_a), op(flip_b), m, n, k, 1, a, b, 0, c);
  }
#endif
  if constexpr (std::is_same_v<T, float>) {
    kernels::Sgemm(flip_a, flip_b, m, n, k, a, b, c, false);
  } else {
    caffe_cpu_gemm<T>(op(flip_a), op(flip_b), m, n, k, 1, a, b, 0, c);
  }
}

template <typename T>
void CheckOneLabelEach(const vector<Blob<T>*>& bottom) {
  REFUSE_IF(bottom[0]->num_axes() < 2 || bottom[0]->count() == 0)
      << "The first bottom has shape " << bottom[0]->shape_string()
      << ". It needs a row of values for each sample, and the labels go "
         "second.";
  REFUSE_IF(bottom.size() > 1 && bottom[1]->count() != bottom[0]->shape(0))
      << "The first bottom has " << bottom[0]->shape(0) << " rows, but the "
      << "labels have shape " << bottom[1]->shape_string()
      << ". Give one label for each row, as the second bottom.";
}

template <typename T>
kernels::LabelSet CheckedLabels(const LayerParameter& layer,
                                const Blob<T>& labels, int classes) {
  const LossParameter& loss = layer.loss_param();
  CheckLabels(labels, classes, loss.has_ignore_label(), loss.ignore_label());
  return {classes, loss.has_ignore_label(), loss.ignore_label()};
}

#define INSTANTIATE_ROWS(T)                                                  \
  template void Copy(int, const T*, T*);                                     \
  template void Multiply(bool, bool, int, int, int, const T*, const T*, T*); \
  template void CheckOneLabelEach(const vector<Blob<T>*>&);                  \
  template kernels::LabelSet CheckedLabels(const LayerParameter&,            \
                                           const Blob<T>&, int)
INSTANTIATE_ROWS(float);
INSTANTIATE_ROWS(double);

}  // namespace caffe::rows
