#ifndef KERNELS_SAMPLER_HPP_
#define KERNELS_SAMPLER_HPP_

#include <cstdint>
#include <vector>

namespace kernels {

/// Place `index` of a random order of 0 to `count` - 1, which `key` chooses.
uint64_t Shuffled(uint64_t key, uint64_t index, uint64_t count);

/**
 * Which record stands at each place of the endless stream of training rows.
 * It is a pure function with no cursor, so a resume and the ranks need no more
 * than their places.
 */
class Sampler {
 public:
  /// Every record once an epoch.
  Sampler(uint64_t records, bool shuffle)
      : records_(records), shuffle_(shuffle) {}
  /// Runs of `per_class` records of one class. Classes take turns whatever
  /// their size, and none comes twice in a batch unless there are too few.
  /// Records with a negative label are left out.
  Sampler(const std::vector<int32_t>& labels, int per_class, bool shuffle);

  bool empty() const { return records_ == 0; }
  /// `batch_rows` counts all ranks.
  uint64_t Record(uint64_t seed, uint64_t place, uint64_t batch_rows) const;

 private:
  uint64_t Order(uint64_t key, uint64_t index, uint64_t count) const {
    return shuffle_ ? Shuffled(key, index, count) : index;
  }

  uint64_t records_;
  bool shuffle_;
  uint64_t per_class_ = 0;
  /// Class i has by_class_[starts_[i]] to by_class_[starts_[i + 1] - 1].
  std::vector<uint32_t> by_class_, starts_;
};

}  // namespace kernels

#endif  // KERNELS_SAMPLER_HPP_
