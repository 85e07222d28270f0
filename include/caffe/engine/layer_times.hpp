#ifndef CAFFE_ENGINE_LAYER_TIMES_HPP_
#define CAFFE_ENGINE_LAYER_TIMES_HPP_

#include <vector>

#include "caffe/net.hpp"
#include "caffe/util/benchmark.hpp"

namespace caffe::engine {

/// A callback for after each layer, which adds up the microseconds that each
/// takes. Layers that run as one count for the first of them in the pass.
class LayerTimes : public Net<float>::Callback {
 public:
  LayerTimes(Timer* timer, std::vector<double>* times)
      : timer_(*timer), times_(*times) {}

 protected:
  void run(int layer) override {
    times_[layer] += timer_.MicroSeconds();
    timer_.Start();
  }

 private:
  Timer& timer_;
  std::vector<double>& times_;
};

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_LAYER_TIMES_HPP_
