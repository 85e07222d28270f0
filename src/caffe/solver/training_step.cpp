#include "caffe/solver/training_step.hpp"

#include <cmath>
#include <mutex>
#include <typeinfo>

#include "caffe/engine/settings.hpp"
#include "caffe/layers/rows.hpp"
#include "caffe/replicas.hpp"
#include "caffe/solver/divergence.hpp"
#include "caffe/step_rules.hpp"
#include "caffe/system/late_results.hpp"
#include "caffe/system/threads.hpp"

namespace caffe {

template <typename Dtype>
TrainingStep<Dtype>::TrainingStep(Solver<Dtype>* solver) : solver_(*solver) {
  const std::lock_guard lock(solver_.commit_mutex_);
  solver_.net()->statistics().Save();
}

template <typename Dtype>
bool TrainingStep<Dtype>::Run(const std::function<void(Dtype)>& report) {
  Net<Dtype>& net = *solver_.net();
  Publish(solver_, solver_.iter(), solver_.GetLearningRate());

  // The passes add up the gradients, and CenterLoss stages its centers' step.
  const int passes = solver_.param().iter_size();
  double total = 0;
  LateResults late(net.step());
  late.loss = &total;
  for (int pass = 0; pass < passes; ++pass) {
    if (pass > 0 && AskedToStop(pass)) return false;
    const Dtype known_at_once = net.ForwardBackward();
    total += known_at_once;
  }
  late.loss = nullptr;  // A callback's own passes are no part of it.

  // Here the ranks, if there are several, average gradients and merge stages.
  for (auto* callback : solver_.callbacks()) callback->on_gradients_ready();

  // On a GPU, this is where the host waits.
  if (LateResults::PutsOff(net.step())) solver_.divergence_.Start(net);
  late.Finish();
  const Dtype loss = total / passes;
  report(loss);
  if (!std::isfinite(loss)) {
    throw Diverged("The loss is " + std::to_string(std::abs(loss)) +
                   " at iteration " + std::to_string(solver_.iter()));
  }

  const std::lock_guard lock(solver_.commit_mutex_);
  solver_.ApplyUpdate();
  net.statistics().Keep();
  return true;
}

template <typename Dtype>
void TrainingStep<Dtype>::Commit(SGDSolver<Dtype>& solver, Dtype rate) {
  const std::lock_guard lock(solver.commit_mutex_);
  Net<Dtype>& net = *solver.net();
  SettleThreads();
  Publish(solver, solver.iter(), rate);  // A script may have set base_lr.

  // First everything that can throw.
  std::function<void()> update_weights;
  try {
    solver.divergence_.Finish(net);
    solver.ClipGradients();
    for (LayerState* state : net.states()) state->Check();
    update_weights = PrepareUpdate(solver, rate);
  } catch (...) {
    for (LayerState* state : net.states()) state->Clear();
    throw;
  }

  // Then the commits, which cannot.
  for (LayerState* state : net.states()) state->Commit();
  update_weights();
  Publish(solver, ++solver.iter_, rate);
}

template <typename Dtype>
TrainingStep<Dtype>::~TrainingStep() {
  solver_.divergence_.Cancel();
  const std::lock_guard lock(solver_.commit_mutex_);
  try {
    for (LayerState* state : solver_.net()->states()) state->Clear();
    solver_.net()->statistics().PutBack();
  } catch (const std::exception& error) {
    // Only a GPU that has already failed gets here, with its error on the way.
    LOG(ERROR) << error.what();
  }
}

template <typename Dtype>
void TrainingStep<Dtype>::Publish(Solver<Dtype>& solver, int iteration,
                                  Dtype rate) {
  Step step = solver.first_step_;
  step.iteration = iteration;
  step.rate = rate;
  solver.net()->set_step(step);
  for (const auto& net : solver.test_nets()) net->set_step(step);
}

template <typename Dtype>
bool TrainingStep<Dtype>::AskedToStop(int passes_done) {
  // Ranks must agree, which costs a collective, so they ask less often.
  if (Caffe::solver_count() > 1 && passes_done % 16) return false;
  const SolverAction::Enum request = solver_.GetRequestedAction();
  if (request == SolverAction::SNAPSHOT) solver_.Snapshot();
  for (const string& vote :
       Replicas::Gather(request == SolverAction::STOP ? "stop" : "")) {
    if (vote.empty()) continue;
    solver_.Seek(solver_.iter(), solver_.current_step());  // Rewinds the data.
    return true;
  }
  return false;
}

template <typename Dtype>
std::function<void()> TrainingStep<Dtype>::PrepareUpdate(
    SGDSolver<Dtype>& solver, Dtype rate) {
  Net<Dtype>& net = *solver.net();
  const auto& params = net.learnable_params();
  const auto& history = solver.history();
  if constexpr (std::is_same_v<Dtype, float>) {
    const auto is = [&](const auto&... types) {
      return ((typeid(solver) == types) || ...);
    };
    // A subclass may have a rule of its own, whatever it calls itself.
    if (engine::ChosenEngine() != engine::Engine::kCaffe &&
        is(typeid(SGDSolver<float>), typeid(NesterovSolver<float>),
           typeid(AdaGradSolver<float>), typeid(RMSPropSolver<float>),
           typeid(AdaDeltaSolver<float>), typeid(AdamSolver<float>))) {
      const kernels::Method method = *MethodOf(solver.type());
      std::vector<kernels::DenseUpdate> updates;
      for (size_t i = 0; i < params.size(); ++i) {
        updates.push_back(
            {RuleOf<float>(method, net.step(), net.params_lr()[i],
                           net.params_weight_decay()[i]),
             rows::MutableData(params[i]), rows::MutableDiff(params[i]),
             rows::MutableData(history[i].get()),
             rows::MutableData(
                 history[history.size() - params.size() + i].get()),
             params[i]->count()});
      }
#ifndef CPU_ONLY
      if (rows::OnGpu()) return [updates] { kernels::UpdateOnGpu(updates); };
#endif
      return [updates] { kernels::UpdateOnCpu(updates); };
    }
  }
  // Caffe's own code, which is also what the tests compare the rule above with.
  const bool plain = typeid(solver) == typeid(SGDSolver<Dtype>) &&
                     solver.param().regularization_type() == "L2";
  for (const auto& blob : history) rows::MutableData(blob.get());
  for (size_t i = 0; !plain && i < params.size(); ++i) {
    rows::MutableData(solver.update_[i].get());
    rows::MutableData(solver.temp_[i].get());
  }
  return [&solver, &net, rate] {
    for (size_t i = 0; i < net.learnable_params().size(); ++i) {
      solver.Normalize(i);
      solver.Regularize(i);
      solver.ComputeUpdateValue(i, rate);
    }
    net.Update();
  };
}

INSTANTIATE_CLASS(TrainingStep);

}  // namespace caffe
