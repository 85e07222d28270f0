#ifndef CAFFE_STEP_HPP_
#define CAFFE_STEP_HPP_

#include <cstdint>
#include <memory>

#include "kernels/random.hpp"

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

using kernels::Random, kernels::RandomBelow, kernels::RandomFraction,
    kernels::RandomKey;

}  // namespace caffe

#endif  // CAFFE_STEP_HPP_
