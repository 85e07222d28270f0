#include "kernels/sampler.hpp"

#include <algorithm>

#include "kernels/random.hpp"

namespace kernels {

// A Feistel network permutes the numbers of 2 * half bits. Following it until
// it lands below `count` permutes those.
uint64_t Shuffled(uint64_t key, uint64_t index, uint64_t count) {
  int half = 2;
  while ((count - 1) >> 2 * half) ++half;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = index >> half, right = index & mask;
    for (uint64_t round = 0; round < 8; ++round) {
      left = (left + Random(key, right << 3 | round)) & mask;
      std::swap(left, right);
    }
    index = left << half | right;
  } while (index >= count);
  return index;
}

Sampler::Sampler(const std::vector<int32_t>& labels, int per_class,
                 bool shuffle)
    : shuffle_(shuffle), per_class_(per_class) {
  std::vector<uint64_t> sorted;
  for (size_t record = 0; record < labels.size(); ++record) {
    const int64_t label = labels[record];
    if (label >= 0) sorted.push_back(label << 32 | record);
  }
  std::sort(sorted.begin(), sorted.end());
  records_ = sorted.size();
  for (size_t i = 0; i < records_; ++i) {
    if (i == 0 || sorted[i] >> 32 != sorted[i - 1] >> 32) starts_.push_back(i);
    by_class_.push_back(static_cast<uint32_t>(sorted[i]));
  }
  starts_.push_back(records_);
}

uint64_t Sampler::Record(uint64_t seed, uint64_t place,
                         uint64_t batch_rows) const {
  if (!per_class_) {
    return Order(Random(seed, place / records_), place % records_, records_);
  }
  // A round is a whole number of batches, so the classes left over sit it out.
  const uint64_t classes = starts_.size() - 1, runs = batch_rows / per_class_;
  const uint64_t length =
      shuffle_ && classes > runs ? classes - classes % runs : classes;
  const uint64_t run = place / per_class_, round = run / length;
  const uint64_t chosen = Order(Random(seed, round, 0), run % length, classes);

  // The class's records are dealt out in runs, and then shuffled again.
  const uint64_t size = starts_[chosen + 1] - starts_[chosen];
  const uint64_t deals = std::max<uint64_t>(1, size / per_class_);
  const uint64_t index = round % deals * per_class_ + place % per_class_;
  const uint64_t key = Random(seed, round / deals, 1 + chosen);
  return by_class_[starts_[chosen] + Order(key, index % size, size)];
}

}  // namespace kernels
