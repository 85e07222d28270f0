// The fixture that runs a net twice, with the engines and with Caffe's own
// layers, and compares every blob, gradient and stored statistic.

#ifndef TESTS_CPP_ENGINE_TEST_HPP_
#define TESTS_CPP_ENGINE_TEST_HPP_

#include <google/protobuf/text_format.h>
#include <omp.h>

#include <boost/format.hpp>
#include <cmath>
#include <cstdlib>
#include <random>
#include <string>
#include <typeinfo>
#include <vector>

#include "caffe/net.hpp"
#include "devices.hpp"

namespace caffe {
namespace {

using Shape = std::vector<int>;
using std::string;

template <typename... Values>
string Text(const string& pattern, const Values&... values) {
  return (boost::format(pattern) % ... % values).str();
}

/// A layer with the top "y", or in place on its one bottom.
string LayerText(const string& type, const string& rest,
                 const string& bottom = "x0", const string& top = "y") {
  return Text("layer { name: '%s %s' type: '%s' bottom: '%s' top: '%s' %s }\n",
              type, top, type, bottom, top, rest);
}

std::unique_ptr<Net<float>> Build(const string& layers, int inputs,
                                  const Shape& shape, const char* engine,
                                  Phase phase = TRAIN) {
  NetParameter param;
  string text =
      "force_backward: true state { phase: " + Phase_Name(phase) + "}";
  for (int i = 0; i < inputs; ++i) {
    text += Text("layer { name: 'x%1%' type: 'Input' top: 'x%1%' ", i);
    text += "input_param { shape {";
    for (const int size : shape) text += Text(" dim: %d", size);
    text += "}}}";
  }
  CHECK(google::protobuf::TextFormat::ParseFromString(text + layers, &param));
  setenv("CAFFE_ENGINE", engine, 1);
  auto net = std::make_unique<Net<float>>(param);
  unsetenv("CAFFE_ENGINE");
  return net;
}

int EnginesIn(const Net<float>& net) {
  int count = 0;
  for (const auto& layer : net.layers()) {
    count += string(typeid(*layer).name()).find("engine") != string::npos;
  }
  return count;
}

template <typename Device>
class EngineTest : public DeviceTest<Device> {
 protected:
  void TearDown() override {
    omp_set_num_threads(threads_);
    DeviceTest<Device>::TearDown();
  }

  int Between(int low, int high) {
    return std::uniform_int_distribution(low, high)(random_);
  }
  bool Coin() { return Between(0, 1); }
  string Top() { return Coin() ? "x0" : "y"; }

  /// Planes smaller and larger than a tile, in batches that do and do not
  /// slice.
  Shape AnyShape() {
    const Shape shapes[] = {
        {Between(2, 40), Between(1, 1500)},
        {Between(2, 20), Between(1, 40), Between(1, 9)},
        {Between(2, 14), Between(1, 70), 4, Between(1, 9)},
        {Between(1, 13), Between(1, 4), 37, Between(20, 60)}};
    return shapes[Between(0, 3)];
  }

  /// Two passes at each shape: gradients add up, as they do under iter_size.
  void Compare(const string& layers, const std::vector<Shape>& shapes,
               int inputs = 1) {
    const int threads = Between(1, 3);
    omp_set_num_threads(threads);
    SCOPED_TRACE(Text("%s on %s, %d threads", layers,
                      testing::PrintToString(shapes), threads));
    const auto ours = Build(layers, inputs, shapes[0], "DEFAULT");
    Caffe::set_mode(Caffe::CPU);
    const auto theirs = Build(layers, inputs, shapes[0], "CAFFE");
    ASSERT_TRUE(ours->plan());
    ASSERT_FALSE(theirs->plan() || EnginesIn(*theirs));
    for (size_t i = 0; i < ours->params().size(); ++i) {
      Blob<float>& param = *theirs->params()[i];
      // BatchNorm's statistics must be positive.
      const bool statistic = theirs->params_lr()[i] == 0;
      Fill(param.count(), statistic ? 2 : 0, param.mutable_cpu_data());
      ours->params()[i]->CopyFrom(param);
    }
    for (const Shape& shape : shapes) {
      for (int pass = 0; pass < 2; ++pass) {
        const auto start = random_;
        Step(*theirs, shape, Caffe::CPU);
        random_ = start;
        Step(*ours, shape, Device::kMode);
        ExpectClose(ours->blobs(), theirs->blobs(), "blob");
        ExpectClose(ours->params(), theirs->params(), "parameter");
      }
    }
  }

  void CompareConvolution(const string& settings,
                          const std::vector<Shape>& shapes) {
    // cuDNN rounds its factors to TF32's 10 bits on cards that have it.
    if (Device::kMode == Caffe::GPU) tolerance_ = 3e-3;
    Compare(
        LayerText("Convolution", Text("convolution_param { bias_term: %d %s }",
                                      Coin(), settings)),
        shapes);
  }

  // Relative to a blob's largest value. Winograd's transforms cost about 1e-5,
  // and Caffe's long float sums more.
  float tolerance_ = 1e-4;
  int forward_stop_ = 0, backward_stop_ = 0;  // Passes pause past this layer.
  float input_mean_ = 0;
  float input_step_ = 0;  // If set, inputs are multiples of it, with many ties.

 private:
  void Fill(int count, float mean, float* values, float step = 0) {
    std::uniform_real_distribution<float> draw(mean - 1, mean + 1);
    for (int i = 0; i < count; ++i) {
      values[i] =
          step ? std::round(draw(random_) / step) * step : draw(random_);
    }
  }

  void Step(Net<float>& net, const Shape& shape, Caffe::Brew mode) {
    Caffe::set_mode(mode);
    for (Blob<float>* x : net.input_blobs()) {
      x->Reshape(shape);
      Fill(x->count(), input_mean_, x->mutable_cpu_data(), input_step_);
    }
    const int last = net.layers().size() - 1;
    net.ForwardFromTo(0, forward_stop_);
    if (forward_stop_ < last) net.ForwardFrom(forward_stop_ + 1);
    for (Blob<float>* y : net.output_blobs()) {
      Fill(y->count(), 0.25, y->mutable_cpu_diff());
    }
    if (backward_stop_ < last) net.BackwardTo(backward_stop_ + 1);
    net.BackwardFrom(backward_stop_);
  }

  void ExpectClose(const std::vector<shared_ptr<Blob<float>>>& ours,
                   const std::vector<shared_ptr<Blob<float>>>& theirs,
                   const char* kind) {
    for (size_t i = 0; i < ours.size(); ++i) {
      const Blob<float>&a = *ours[i], &b = *theirs[i];
      ASSERT_EQ(a.shape(), b.shape());
      EXPECT_LE(Distance(a.count(), a.cpu_data(), b.cpu_data()), tolerance_)
          << "data of " << kind << " " << i;
      EXPECT_LE(Distance(a.count(), a.cpu_diff(), b.cpu_diff()), tolerance_)
          << "diff of " << kind << " " << i;
    }
  }

  static float Distance(int count, const float* ours, const float* theirs) {
    float largest = 1, gap = 0;
    for (int i = 0; i < count; ++i) {
      if (!std::isfinite(ours[i] - theirs[i])) return INFINITY;
      largest = std::max(largest, std::abs(theirs[i]));
      gap = std::max(gap, std::abs(ours[i] - theirs[i]));
    }
    return gap / largest;
  }

  std::minstd_rand random_{2016};
  int threads_ = omp_get_max_threads();
};

}  // namespace
}  // namespace caffe

#endif  // TESTS_CPP_ENGINE_TEST_HPP_
