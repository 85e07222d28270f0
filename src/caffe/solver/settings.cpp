#include "caffe/solver/settings.hpp"

#include <algorithm>
#include <cmath>

#include "caffe/common.hpp"
#include "caffe/util/rng.hpp"

namespace caffe {

static bool DrawsItsSeed(const Step& step) {
  return step.settings->random_seed() < 0 && step.ranks == 1;
}

Step FirstStep(const SolverParameter& param) {
  REFUSE_IF(param.test_iter_size() && param.test_interval() < 1)
      << "The solver has test_iter but no test_interval. Give the iterations "
      << "between tests, or remove test_iter.";
  for (const int batches : param.test_iter()) {
    // 0 is a common way to turn a test off, but has no mean loss.
    REFUSE_IF(batches < (param.test_compute_loss() ? 1 : 0))
        << "test_iter is " << batches << ". Give the batches in one test.";
  }
  // Caffe would find this out in the middle of an update.
  const string& decay = param.regularization_type();
  REFUSE_IF(param.weight_decay() && decay != "L1" && decay != "L2")
      << "regularization_type is '" << decay << "'. Use L1 or L2.";

  Step step;
  step.solver = true;
  step.settings = std::make_shared<SolverParameter>(param);
  step.passes = param.iter_size();
  step.rank = Caffe::solver_rank();
  step.ranks = Caffe::solver_count();
  step.rate = param.base_lr();
  step.momentum = param.momentum();
  step.weight_decay = param.weight_decay();
  rng_t copy = *caffe_rng();  // The fillers draw what they do in stock Caffe.
  step.seed =
      DrawsItsSeed(step) ? copy() : std::max<int64_t>(0, param.random_seed());
  return step;
}

void ResumeSeed(uint64_t seed, Step* step) {
  if (DrawsItsSeed(*step)) step->seed = seed;
}

void CheckSchedule(const SolverParameter& param) {
  const string& policy = param.lr_policy();
  const auto is = [&](auto... names) { return ((policy == names) || ...); };
  REFUSE_IF(!is("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid",
                "cosine"))
      << "lr_policy is '" << policy << "'. Use fixed, step, exp, inv, "
      << "multistep, poly, sigmoid or cosine.";
  REFUSE_IF(!param.has_base_lr())
      << "The solver has no base_lr, so no weight would learn. Set it.";
  REFUSE_IF(is("step", "sigmoid") && param.stepsize() < 1)
      << "lr_policy '" << policy << "' needs a stepsize of 1 or more.";
  REFUSE_IF(is("poly", "cosine") && param.max_iter() < 1)
      << "lr_policy '" << policy << "' reaches 0 at max_iter. Set max_iter.";
  REFUSE_IF(!is("fixed", "poly", "cosine") && param.gamma() < 0)
      << "gamma is " << param.gamma() << ". Give 0 or more.";
  REFUSE_IF(param.warmup_iter() < 0)
      << "warmup_iter is " << param.warmup_iter() << ". Give 0 or more.";
}

double WarmUp(const SolverParameter& param, int iteration) {
  if (iteration >= param.warmup_iter()) return 1;
  return (iteration + 1.0) / param.warmup_iter();
}

double Cosine(const SolverParameter& param, int iteration) {
  const double done = iteration - param.warmup_iter();
  const int length = std::max(1, param.max_iter() - param.warmup_iter());
  return (1 + std::cos(M_PI * std::clamp(done / length, 0.0, 1.0))) / 2;
}

}  // namespace caffe
