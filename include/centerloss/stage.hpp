#ifndef CENTERLOSS_STAGE_HPP_
#define CENTERLOSS_STAGE_HPP_

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

namespace centerloss {

/// The count and residual sum of each class seen since the last commit. Its
/// size follows those classes, and never the number of classes there are.
template <typename T>
class Stage {
 public:
  struct Slot {
    int label;
    int64_t count;
  };

  explicit Stage(int dim) : dim_(dim) {}

  int dim() const { return dim_; }
  int size() const { return static_cast<int>(slots_.size()); }
  const Slot* slots() const { return slots_.data(); }
  T* sum(int slot) const { return sums_.get() + size_t(slot) * dim_; }

  /// Makes room for that many classes in all. Call it before Count.
  void Reserve(size_t classes);

  /// Counts rows of a class and returns its slot. If the slot is new, so is
  /// its sum: the caller overwrites it.
  int Count(int label, int64_t rows, bool* is_new) {
    int& entry = index_[Find(label)];
    *is_new = entry < 0;
    if (*is_new) {
      entry = size();
      slots_.push_back({label, 0});
    }
    slots_[entry].count += rows;
    return entry;
  }

  void Add(int label, int64_t rows, const T* residual_sum);
  void Clear();

  /// A (class, count, residual sum) record for each slot.
  std::string Export() const;
  void Import(const std::string& records, int classes);

 private:
  struct Free {
    void operator()(T* pointer) const { std::free(pointer); }
  };

  // Open addressing, with Fibonacci hashing to spread consecutive labels.
  size_t Find(int label) const {
    size_t at = (uint64_t(label) * 0x9E3779B97F4A7C15u) >> shift_;
    while (index_[at] >= 0 && slots_[index_[at]].label != label) {
      at = (at + 1) & (index_.size() - 1);
    }
    return at;
  }

  int dim_;
  int shift_ = 0;
  size_t capacity_ = 0;
  std::vector<int> index_;
  std::vector<Slot> slots_;
  std::unique_ptr<T, Free> sums_;
};

}  // namespace centerloss

#endif  // CENTERLOSS_STAGE_HPP_
