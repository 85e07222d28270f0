// The matrix products of the convolutions.
//
// oneDNN's products pack both factors on each call and then wait for memory.
// These read the left factor where it lies, take a right one that is packed
// once, and fetch what comes next while they multiply.

#ifndef CAFFE_ENGINE_CPU_GEMM_HPP_
#define CAFFE_ENGINE_CPU_GEMM_HPP_

#include <algorithm>
#include <cstdint>

#include "caffe/engine/values.hpp"
#include "kernels/activations.hpp"

namespace caffe::engine {

/// A row-major matrix whose rows are `pitch` apart, or the transpose of one.
struct Matrix {
  const void* values;
  int64_t rows, columns, pitch;
  Type type = Type::kFloat;
  bool transposed = false;

  Matrix t() const { return {values, columns, rows, pitch, type, !transposed}; }
  Matrix Rows(int64_t first, int64_t count) const {
    return {At(values, type, transposed ? first : first * pitch),
            std::min(count, rows - first),
            columns,
            pitch,
            type,
            transposed};
  }
  Matrix Columns(int64_t first, int64_t count) const {
    return t().Rows(first, count).t();
  }
};

/// A matrix cut into dense panels of 64 columns. It is made of 32-bit words,
/// each a float, or two rows' bfloats. Zeros pad the last panel to whole lines.
struct Panels {
  static constexpr int kWidth = 64, kLine = 16;

  float* words;
  int64_t rows, columns;
  Type type;

  int64_t depth() const {
    return type == Type::kFloat ? rows : CeilDiv(rows, 2);
  }
  int64_t padded() const { return CeilDiv(columns, kLine) * kLine; }
  size_t bytes() const { return sizeof(float) * depth() * padded(); }

  /// `first` is where a panel starts.
  Panels Columns(int64_t first, int64_t count = kWidth) const {
    return {words + first * depth(), rows, std::min(count, columns - first),
            type};
  }
  /// Of a single panel.
  Matrix Words() const { return {words, depth(), columns, padded()}; }
};

/// Copies, and rounds floats for panels of bfloats. Only floats may be
/// transposed.
void Pack(const Matrix& from, const Panels& to);

/// What follows a product: the bias of each column and the result's old values
/// are added, and then the activation is applied.
struct Finish {
  const float* bias = nullptr;
  bool adds = false;
  kernels::Activation activation;

  Finish From(int64_t column) const {
    return {bias ? bias + column : nullptr, adds, activation};
  }
};

/// c = a b, on all threads. Here and below the factors have one type, sums are
/// in float, and no matrix is transposed.
void Multiply(const Matrix& a, const Panels& b, const Matrix& c,
              const Finish& finish = {});

/// c = a' b, or c += a' b, where c is of floats.
void SumOverRows(const Matrix& a, const Matrix& b, const Matrix& c, bool adds);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_GEMM_HPP_
