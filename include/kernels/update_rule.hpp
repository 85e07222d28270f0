// How Caffe's six solvers move a weight. Dense parameters and the sampled rows
// of a classifier both take their step from here, on both devices.

#ifndef KERNELS_UPDATE_RULE_HPP_
#define KERNELS_UPDATE_RULE_HPP_

#include <cmath>
#include <cstdint>
#include <vector>

#include "kernels/compiler.hpp"

namespace kernels {

enum class Method { kSgd, kNesterov, kAdaGrad, kRmsProp, kAdaDelta, kAdam };

inline bool HasSecondHistory(Method method) {
  return method == Method::kAdaDelta || method == Method::kAdam;
}

template <typename T>
struct UpdateRule {
  Method method;
  /// `keep` is the share of its running mean of squares that a step keeps.
  T rate, momentum, keep, delta;
  T gradient_scale, l2_decay, l1_decay;

  /// Calls loop(update), where update(i, gradient) moves weight i and returns
  /// the amount taken off it. So the choice of method is outside the loop.
  template <typename Loop>
  KERNELS_HOST_DEVICE KERNELS_INLINED void Apply(T* weights, T* history,
                                                 T* second,
                                                 const Loop& loop) const {
    const auto run = [&](auto change) KERNELS_INLINED {
      loop([&](int64_t i, T gradient) KERNELS_INLINED {
        const T w = weights[i];
        // Without decay an infinite weight, such as a mask's, must stay out.
        const T decay =
            (l2_decay != 0 ? l2_decay * w : 0) + (w > 0   ? l1_decay
                                                  : w < 0 ? -l1_decay
                                                          : 0);
        const T step = change(gradient_scale * gradient + decay, history[i], i);
        weights[i] = w - step;
        return step;
      });
    };
    const auto mean_square = [&](T& mean, T value) KERNELS_INLINED {
      return mean = keep * mean + (1 - keep) * value * value;
    };
    switch (method) {
      case Method::kSgd:
        return run(
            [&](T g, T& h, int64_t) { return h = momentum * h + rate * g; });
      case Method::kNesterov:
        return run([&](T g, T& h, int64_t) {
          h = momentum * h + rate * g;
          return momentum * h + rate * g;
        });
      case Method::kAdaGrad:
        return run([&](T g, T& h, int64_t) {
          return rate * g / (std::sqrt(h += g * g) + delta);
        });
      case Method::kRmsProp:
        return run([&](T g, T& h, int64_t) {
          return rate * g / (std::sqrt(mean_square(h, g)) + delta);
        });
      case Method::kAdaDelta:
        return run([&](T g, T& h, int64_t i) {
          const T move =
              g * std::sqrt((second[i] + delta) / (mean_square(h, g) + delta));
          mean_square(second[i], move);
          return rate * move;
        });
      case Method::kAdam:
        return run([&](T g, T& h, int64_t i) {
          h = momentum * h + (1 - momentum) * g;
          return rate * h / (std::sqrt(mean_square(second[i], g)) + delta);
        });
    }
  }
};

/// A whole parameter's update. As in Caffe, `diff` is left holding the step.
struct DenseUpdate {
  UpdateRule<float> rule;
  float *data, *diff, *history, *second_history;
  int count;
};

void UpdateOnCpu(const std::vector<DenseUpdate>& updates);
void UpdateOnGpu(const std::vector<DenseUpdate>& updates);

}  // namespace kernels

#endif  // KERNELS_UPDATE_RULE_HPP_
