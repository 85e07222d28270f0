#include "centerloss/stage.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>

namespace centerloss {

template <typename T>
void Stage<T>::Reserve(size_t classes) {
  if (classes <= capacity_) return;
  const size_t capacity = std::max(classes, capacity_ + capacity_ / 2);
  // Huge pages spare a large stage its page faults and TLB misses.
  constexpr size_t kHugePage = 2 << 20;
  const size_t bytes = capacity * dim_ * sizeof(T);
  void* memory;
  if (posix_memalign(&memory, bytes < kHugePage ? 64 : kHugePage, bytes)) {
    throw std::bad_alloc();
  }
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
  std::copy(sum(0), sum(size()), static_cast<T*>(memory));
  sums_.reset(static_cast<T*>(memory));
  capacity_ = capacity;

  int bits = 4;
  while ((size_t{1} << bits) < 4 * capacity) ++bits;
  shift_ = 64 - bits;
  index_.assign(size_t{1} << bits, -1);
  for (int slot = 0; slot < size(); ++slot) {
    index_[Find(slots_[slot].label)] = slot;
  }
}

template <typename T>
void Stage<T>::Add(int label, int64_t rows, const T* residual_sum) {
  bool is_new;
  T* total = sum(Count(label, rows, &is_new));
  if (is_new) std::fill_n(total, dim_, T{0});
  for (int d = 0; d < dim_; ++d) total[d] += residual_sum[d];
}

template <typename T>
void Stage<T>::Clear() {
  if (slots_.size() * 64 > index_.size()) {
    std::fill(index_.begin(), index_.end(), -1);
  } else {
    // One large batch must not slow every later small one. Newest first keeps
    // the probe sequences of the remaining slots whole.
    for (int slot = size() - 1; slot >= 0; --slot) {
      index_[Find(slots_[slot].label)] = -1;
    }
  }
  slots_.clear();
}

template <typename T>
std::string Stage<T>::Export() const {
  std::string records;
  records.reserve(size() * (2 * sizeof(int64_t) + dim_ * sizeof(T)));
  for (int slot = 0; slot < size(); ++slot) {
    const int64_t head[] = {slots_[slot].label, slots_[slot].count};
    records.append(reinterpret_cast<const char*>(head), sizeof head);
    records.append(reinterpret_cast<const char*>(sum(slot)), dim_ * sizeof(T));
  }
  return records;
}

template <typename T>
void Stage<T>::Import(const std::string& records, int classes) {
  int64_t head[2];
  std::vector<T> residual_sum(dim_);
  const size_t record = sizeof head + dim_ * sizeof(T);
  Reserve(std::min<size_t>(classes, size() + records.size() / record));
  for (size_t at = 0; at + record <= records.size(); at += record) {
    std::memcpy(head, &records[at], sizeof head);
    std::memcpy(residual_sum.data(), &records[at + sizeof head],
                dim_ * sizeof(T));
    if (records.size() % record || head[0] < 0 || head[0] >= classes) {
      throw std::invalid_argument(
          "The ranks' centers differ in shape. Give all ranks the same net.");
    }
    Add(head[0], head[1], residual_sum.data());
  }
}

template class Stage<float>;
template class Stage<double>;

}  // namespace centerloss
