#include "caffe/engine/update.hpp"

#include <typeinfo>
#include <vector>

#include "caffe/engine/factory.hpp"
#include "caffe/engine/tensor.hpp"

namespace caffe::engine {

bool UpdateFused(SGDSolver<float>& solver, float rate) {
  const SolverParameter& param = solver.param();
  if (typeid(solver) != typeid(SGDSolver<float>) ||
      param.regularization_type() != "L2" || !Enabled()) {
    return false;
  }
  Net<float>& net = *solver.net();
  std::vector<SgdUpdate> updates;
  for (size_t i = 0; i < net.learnable_params().size(); ++i) {
    Blob<float>& blob = *net.learnable_params()[i];
    updates.push_back({MutableData(blob), MutableDiff(blob),
                       MutableData(*solver.history()[i]), blob.count(),
                       param.momentum(), rate * net.params_lr()[i],
                       1.f / param.iter_size(),
                       param.weight_decay() * net.params_weight_decay()[i]});
  }
#ifndef CPU_ONLY
  if (OnGpu()) UpdateOnGpu(updates);
#endif
  if (!OnGpu()) UpdateOnCpu(updates);
  return true;
}

}  // namespace caffe::engine
