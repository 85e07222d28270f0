#ifndef CAFFE_STEP_HPP_
#define CAFFE_STEP_HPP_

#include <cstdint>
#include <memory>
#include <string_view>

#ifdef __CUDACC__
#define CAFFE_HOST_DEVICE __host__ __device__
#else
#define CAFFE_HOST_DEVICE
#endif

namespace caffe {

class SolverParameter;

/**
 * @brief Where training stands. A layer reads it as `step()`.
 *
 * Whatever varies over a run should be a function of these values, so that a
 * resumed run needs nothing else. Read them on each use: a restore may change
 * any of them, the seed included.
 */
struct Step {
  bool solver = false;  // False in a net that has none.
  uint64_t seed = 0;    // The same on all ranks.
  int iteration = 0;    // The updates made so far.
  /// The net's forward passes since the iteration began. It goes beyond
  /// `passes` where a script runs the net by hand, so each pass draws anew.
  int pass = 0;
  int passes = 1;  // The solver's iter_size.
  int rank = 0, ranks = 1;
  /// The rate is the schedule's for this iteration, and base_lr during set-up.
  double rate = 0, momentum = 0, weight_decay = 0;
  /// What clip_gradients multiplies this step's gradients by. Known at Commit.
  double clip = 1;
  /// The solver's settings as it was made with them, or null.
  std::shared_ptr<const SolverParameter> settings;

  uint64_t batch() const {
    return static_cast<uint64_t>(iteration) * passes + pass;
  }
};

/// 64 random bits that depend on the arguments alone. `Random(a, b, c)` is
/// `Random(Random(a, b), c)`, so a loop can take the constant part as its key.
/// This is SplitMix64's output number `counter` for the seed `key`.
CAFFE_HOST_DEVICE inline uint64_t Random(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

template <typename... More>
CAFFE_HOST_DEVICE uint64_t Random(uint64_t key, uint64_t first, uint64_t second,
                                  More... more) {
  return Random(Random(key, first), second, more...);
}

/// A key for one named use of a seed, so that two uses draw independently.
inline uint64_t RandomKey(uint64_t seed, std::string_view name) {
  for (const unsigned char letter : name) seed = Random(seed, letter);
  return seed;
}

/// Random bits as a number in [0, 1).
CAFFE_HOST_DEVICE inline float RandomFraction(uint64_t bits) {
  return static_cast<int32_t>(bits >> 40) * 0x1p-24f;
}

/// Random bits as one of 0 to `count` - 1.
CAFFE_HOST_DEVICE inline uint32_t RandomBelow(uint64_t bits, uint32_t count) {
  const uint64_t low = (bits & 0xffffffff) * count;
  return ((bits >> 32) * count + (low >> 32)) >> 32;
}

}  // namespace caffe

#endif  // CAFFE_STEP_HPP_
