// What a layer can work out from the Step: its random draws, and its update.

#ifndef CAFFE_STEP_RULES_HPP_
#define CAFFE_STEP_RULES_HPP_

#include <optional>
#include <string>

#include "caffe/proto/caffe.pb.h"
#include "caffe/step.hpp"
#include "kernels/update_rule.hpp"

namespace caffe {

/// A key for one layer's draws.
uint64_t LayerKey(const LayerParameter& layer, const Step& step);

/// The update rule of one of Caffe's own solvers, by its type.
std::optional<kernels::Method> MethodOf(const std::string& type);

/// This step's rule for a parameter with these multipliers.
template <typename T>
kernels::UpdateRule<T> RuleOf(kernels::Method method, const Step& step,
                              float lr_mult, float decay_mult);

}  // namespace caffe

#endif  // CAFFE_STEP_RULES_HPP_
