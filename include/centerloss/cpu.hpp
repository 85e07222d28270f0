#ifndef CENTERLOSS_CPU_HPP_
#define CENTERLOSS_CPU_HPP_

#include <vector>

#include "centerloss/rule.hpp"
#include "centerloss/stage.hpp"

namespace centerloss {

/// What the CPU kernels keep about one row between Forward and Backward.
template <typename T>
struct Row {
  int label;
  int slot;
  bool opens_slot;
  bool waiting;
  T squared;
  Weights<T> weights;
};

/// The CPU kernels. Results do not depend on the number of threads.
template <typename T>
class Cpu {
 public:
  explicit Cpu(const Rule<T>& rule) : rule_(rule) {}

  /// Reads no feature or center if a label is bad.
  Totals Forward(const Batch<T>& batch, const T* centers);
  /// In one pass, writes scale * p * e to gradient and adds the rows to the
  /// stage. Either may be null.
  void Backward(const Batch<T>& batch, const T* centers, T scale, T* gradient,
                Stage<T>* stage);
  void Commit(const Stage<T>& stage, T* centers) const;

 private:
  Rule<T> rule_;
  std::vector<Row<T>> rows_;
};

}  // namespace centerloss

#endif  // CENTERLOSS_CPU_HPP_
