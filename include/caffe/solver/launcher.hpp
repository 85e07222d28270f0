#ifndef CAFFE_SOLVER_LAUNCHER_HPP_
#define CAFFE_SOLVER_LAUNCHER_HPP_

#include <string>
#include <vector>

#include "caffe/solver.hpp"

namespace caffe {

/// Runs `caffe train` as one rank of an MPI job. Only pycaffe supplies one, so
/// libcaffe and its tools need no MPI library.
class Launcher {
 public:
  virtual ~Launcher() = default;
  /// This rank's card, from those that the user listed.
  virtual int ChooseGpu(const vector<int>& gpus) = 0;
  virtual void Train(const SolverParameter& param, const string& snapshot,
                     const ActionCallback& requested_action) = 0;

  /// NULL for a lone process. Throws under mpirun if none was set.
  static Launcher* Get();
  static void Set(Launcher* launcher);
};

/// The number of processes that the MPI launcher started; 1 without one.
int LaunchedRanks();

}  // namespace caffe

#endif  // CAFFE_SOLVER_LAUNCHER_HPP_
