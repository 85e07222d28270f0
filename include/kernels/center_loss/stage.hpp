#ifndef KERNELS_CENTER_LOSS_STAGE_HPP_
#define KERNELS_CENTER_LOSS_STAGE_HPP_

#include <string>
#include <vector>

#include "kernels/class_index.hpp"
#include "kernels/lines.hpp"

namespace kernels {

/// A slot for each class seen since the last commit, with its residual sum and
/// its count: the sum of its rows' weights.
template <typename T>
class Stage {
 public:
  explicit Stage(int dim) : dim_(dim) {}

  int dim() const { return dim_; }
  int size() const { return labels_.size(); }
  const int* labels() const { return labels_.data(); }
  const double* counts() const { return counts_.data(); }
  T* sum(int slot) { return sums_.data() + size_t(slot) * dim_; }
  const T* sum(int slot) const { return sums_.data() + size_t(slot) * dim_; }

  /// Counts the rows of distinct classes, and gives each one's slot. The sum of
  /// a new slot is stale, and the caller overwrites it.
  void Count(const int* labels, const double* rows, int classes, int* slots);
  void Add(int label, double rows, const T* residual_sum);
  void Clear();

  /// A (class, count, residual sum) record for each slot.
  std::string Export() const;
  void Import(const std::string& records, int classes);

 private:
  int Slot(int label);
  void FitSums();

  int dim_;
  /// Made only when a second batch comes, since most steps have one.
  ClassIndex index_;
  std::vector<int> labels_;
  std::vector<double> counts_;
  Lines<T> sums_;  // Never shrinks, so a steady step clears nothing.
};

}  // namespace kernels

#endif  // KERNELS_CENTER_LOSS_STAGE_HPP_
