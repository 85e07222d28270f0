#ifndef KERNELS_CLASS_INDEX_HPP_
#define KERNELS_CLASS_INDEX_HPP_

#include <algorithm>
#include <cstdint>
#include <vector>

namespace kernels {

/// Numbers classes 0, 1, 2... in the order they are met. Its size follows
/// those classes, and never the number of classes there are.
class ClassIndex {
 public:
  int size() const { return static_cast<int>(labels_.size()); }
  const std::vector<int>& labels() const { return labels_; }

  /// Makes room for that many classes in all. Call it before Add.
  void Reserve(size_t classes) {
    if (4 * classes <= table_.size()) return;
    int bits = 4;
    while ((size_t{1} << bits) < 4 * classes) ++bits;
    shift_ = 64 - bits;
    table_.assign(size_t{1} << bits, -1);
    for (int i = 0; i < size(); ++i) table_[Find(labels_[i])] = i;
  }

  /// The class's number, which is size() if the class is new.
  int Add(int label) {
    int& number = table_[Find(label)];
    if (number < 0) {
      number = size();
      labels_.push_back(label);
    }
    return number;
  }

  void Clear() {
    if (labels_.size() * 64 > table_.size()) {
      std::fill(table_.begin(), table_.end(), -1);
    } else {
      // One large batch must not slow every later small one. Newest first
      // keeps the probe sequences of the others whole.
      for (int i = size() - 1; i >= 0; --i) table_[Find(labels_[i])] = -1;
    }
    labels_.clear();
  }

 private:
  // Open addressing, with Fibonacci hashing to spread consecutive labels.
  size_t Find(int label) const {
    size_t at = (uint64_t(label) * 0x9E3779B97F4A7C15u) >> shift_;
    while (table_[at] >= 0 && labels_[table_[at]] != label) {
      at = (at + 1) & (table_.size() - 1);
    }
    return at;
  }

  int shift_ = 0;
  std::vector<int> table_;
  std::vector<int> labels_;
};

}  // namespace kernels

#endif  // KERNELS_CLASS_INDEX_HPP_
