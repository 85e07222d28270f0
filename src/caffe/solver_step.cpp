#include "caffe/solver_step.hpp"

#include "caffe/common.hpp"
#include "caffe/util/rng.hpp"

namespace caffe {

uint64_t RunSeed(const SolverParameter& param) {
  if (param.random_seed() >= 0) return param.random_seed();
  if (Caffe::solver_count() > 1) return 0;
  rng_t copy = *caffe_rng();  // The fillers draw what they do in stock Caffe.
  return copy();
}

Step FirstStep(const SolverParameter& param, uint64_t seed) {
  Step step;
  step.solver = true;
  step.seed = seed;
  step.passes = param.iter_size();
  step.rank = Caffe::solver_rank();
  step.ranks = Caffe::solver_count();
  step.rate = param.base_lr();
  step.momentum = param.momentum();
  step.weight_decay = param.weight_decay();
  step.plain_sgd = param.type() == "SGD" && param.regularization_type() == "L2";
  return step;
}

}  // namespace caffe
