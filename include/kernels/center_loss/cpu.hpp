#ifndef KERNELS_CENTER_LOSS_CPU_HPP_
#define KERNELS_CENTER_LOSS_CPU_HPP_

#include <vector>

#include "kernels/center_loss/rule.hpp"
#include "kernels/center_loss/stage.hpp"
#include "kernels/class_index.hpp"

namespace kernels {

/**
 * The CPU kernels. Each thread keeps to its own part of the batch in every
 * pass, because cache lines that change cores cost more than the arithmetic.
 *
 * - Few classes with many rows: the parts are ranges of the batch, which
 *   stream from memory, and each part has its own sum for each class.
 * - Otherwise rows are visited class by class and the parts are whole classes,
 *   so a center is fetched once a pass, and its sum goes straight to the stage.
 *
 * Sums have a fixed order, so results repeat for a given number of threads.
 */
template <typename T>
class Cpu {
 public:
  explicit Cpu(const Rule<T>& rule) : rule_(rule) {}

  /// Reads no feature or center if a label is bad.
  Totals Forward(const Batch<T>& batch, const T* centers);
  /// In one pass, writes scale * w * e to gradient and adds the rows to the
  /// stage. Either may be null.
  void Backward(const Batch<T>& batch, const T* centers, T scale, T* gradient,
                Stage<T>* stage);
  /// Applies the stage, and empties it.
  void Commit(Stage<T>* stage, T* centers) const;

  /// A row of the batch. Its group is its class's number in this batch.
  struct Visit {
    int row, label, group;
  };

 private:
  /// Fills the members below, and returns the number of bad labels.
  int Plan(const Batch<T>& batch);
  void SortByClass();

  Rule<T> rule_;
  ClassIndex groups_;
  std::vector<int> group_sizes_;
  std::vector<double> group_counts_;  // The sums of their rows' weights.
  bool by_class_ = false;
  /// The order of both passes, and where each part starts and ends in it.
  std::vector<Visit> visits_;
  std::vector<int> edges_;
  std::vector<Weights<T>> weights_;

  std::vector<Visit> unsorted_;
  std::vector<int> per_group_;
  std::vector<Lines<T>> part_sums_;
  Lines<T> zeros_;
};

}  // namespace kernels

#endif  // KERNELS_CENTER_LOSS_CPU_HPP_
