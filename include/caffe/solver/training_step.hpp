#ifndef CAFFE_SOLVER_TRAINING_STEP_HPP_
#define CAFFE_SOLVER_TRAINING_STEP_HPP_

#include <functional>

#include "caffe/sgd_solvers.hpp"

namespace caffe {

/**
 * @brief One step of training, which happens whole or changes nothing.
 *
 * Caffe's solver calls Run for each iteration. Run calls the solver's
 * ApplyUpdate, which a script may also call by hand, and that calls Commit.
 * All that a snapshot holds changes under the solver's mutex, so any thread may
 * take one.
 */
template <typename Dtype>
class TrainingStep {
 public:
  /// Until it is committed, the step's end leaves the net as it is now.
  explicit TrainingStep(Solver<Dtype>* solver);
  ~TrainingStep();
  TrainingStep(const TrainingStep&) = delete;

  /// The passes, `report` with their mean loss, and the update. Returns false
  /// if the solver was asked to stop between two passes.
  bool Run(const std::function<void(Dtype)>& report);

  /// Checks the gradients, and then moves the centers and the weights.
  static void Commit(SGDSolver<Dtype>& solver, Dtype rate);

  /// Tells the solver's nets that this iteration begins.
  static void Publish(Solver<Dtype>& solver, int iteration, Dtype rate);

 private:
  bool AskedToStop(int passes_done);
  /// Takes the memory of the weights' update, and returns what carries it out.
  static std::function<void()> PrepareUpdate(SGDSolver<Dtype>& solver,
                                             Dtype rate);

  Solver<Dtype>& solver_;
};

}  // namespace caffe

#endif  // CAFFE_SOLVER_TRAINING_STEP_HPP_
