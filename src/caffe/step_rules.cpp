#include "caffe/step_rules.hpp"

#include <cmath>
#include <map>

#include "caffe/common.hpp"

namespace caffe {

uint64_t LayerKey(const LayerParameter& layer, const Step& step) {
  // Names may be missing or repeated, so the tops count too.
  uint64_t key = RandomKey(step.seed, layer.name());
  for (const string& top : layer.top()) key = RandomKey(key, top);
  return key;
}

std::optional<kernels::Method> MethodOf(const string& type) {
  using kernels::Method;
  static const std::map<string, Method> methods{
      {"SGD", Method::kSgd},           {"Nesterov", Method::kNesterov},
      {"AdaGrad", Method::kAdaGrad},   {"RMSProp", Method::kRmsProp},
      {"AdaDelta", Method::kAdaDelta}, {"Adam", Method::kAdam}};
  if (!methods.count(type)) return {};
  return methods.at(type);
}

template <typename T>
kernels::UpdateRule<T> RuleOf(kernels::Method method, const Step& step,
                              float lr_mult, float decay_mult) {
  using kernels::Method;
  const SolverParameter& solver = *step.settings;
  kernels::UpdateRule<T> rule{method};
  rule.rate = step.rate * lr_mult;
  rule.momentum = step.momentum;
  rule.keep = method == Method::kAdam      ? solver.momentum2()
              : method == Method::kRmsProp ? solver.rms_decay()
                                           : step.momentum;
  if (method == Method::kAdam) {
    const int t = step.iteration + 1;
    rule.rate *= std::sqrt(1 - std::pow(rule.keep, t)) /
                 (1 - std::pow(rule.momentum, t));
  }
  rule.delta = solver.delta();
  rule.gradient_scale = T(1) / step.passes;
  (solver.regularization_type() == "L1" ? rule.l1_decay : rule.l2_decay) =
      step.weight_decay * decay_mult;
  return rule;
}

template kernels::UpdateRule<float> RuleOf(kernels::Method, const Step&, float,
                                           float);
template kernels::UpdateRule<double> RuleOf(kernels::Method, const Step&, float,
                                            float);

}  // namespace caffe
