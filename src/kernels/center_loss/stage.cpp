#include "kernels/center_loss/stage.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace kernels {
namespace {

/// What precedes each residual sum in an exported stage.
struct Header {
  int64_t label;
  double count;
};

}  // namespace

template <typename T>
void Stage<T>::FitSums() {
  sums_.resize(std::max(sums_.size(), size_t(size()) * dim_));
}

template <typename T>
int Stage<T>::Slot(int label) {
  index_.Reserve(size() + 1);
  while (index_.size() < size()) index_.Add(labels_[index_.size()]);
  const int slot = index_.Add(label);
  if (slot == size()) {
    labels_.push_back(label);
    counts_.push_back(0);
    FitSums();
  }
  return slot;
}

template <typename T>
void Stage<T>::Count(const int* labels, const double* rows, int classes,
                     int* slots) {
  if (size() == 0) {
    labels_.assign(labels, labels + classes);
    counts_.assign(rows, rows + classes);
    std::iota(slots, slots + classes, 0);
    if (sums_.capacity() < size_t(classes) * dim_) {
      sums_ = Lines<T>();  // Growing would hold the old and the new at once.
      sums_.reserve(size_t(classes + classes / 8) * dim_);
    }
    return FitSums();
  }
  for (int i = 0; i < classes; ++i) {
    slots[i] = Slot(labels[i]);
    counts_[slots[i]] += rows[i];
  }
}

template <typename T>
void Stage<T>::Add(int label, double rows, const T* residual_sum) {
  const int slots = size(), slot = Slot(label);
  counts_[slot] += rows;
  T* total = sum(slot);
  if (slot == slots) std::fill_n(total, dim_, T{0});
  for (int d = 0; d < dim_; ++d) total[d] += residual_sum[d];
}

template <typename T>
void Stage<T>::Clear() {
  index_.Clear();
  labels_.clear();
  counts_.clear();
}

template <typename T>
std::string Stage<T>::Export() const {
  std::string records;
  records.reserve(size() * (sizeof(Header) + dim_ * sizeof(T)));
  for (int slot = 0; slot < size(); ++slot) {
    const Header head{labels()[slot], counts_[slot]};
    records.append(reinterpret_cast<const char*>(&head), sizeof head);
    records.append(reinterpret_cast<const char*>(sum(slot)), dim_ * sizeof(T));
  }
  return records;
}

template <typename T>
void Stage<T>::Import(const std::string& records, int classes) {
  Header head;
  std::vector<T> residual_sum(dim_);
  const size_t record = sizeof head + dim_ * sizeof(T);
  for (size_t at = 0; at < records.size(); at += record) {
    std::memcpy(&head, &records[at], sizeof head);
    if (records.size() % record || head.label < 0 || head.label >= classes) {
      throw std::invalid_argument(
          "The ranks' centers differ in shape. Give all ranks the same net.");
    }
    std::memcpy(residual_sum.data(), &records[at + sizeof head],
                dim_ * sizeof(T));
    Add(head.label, head.count, residual_sum.data());
  }
}

template class Stage<float>;
template class Stage<double>;

}  // namespace kernels
