#ifndef TESTS_CPP_DEVICES_HPP_
#define TESTS_CPP_DEVICES_HPP_

#include <gtest/gtest.h>

#include "caffe/common.hpp"

namespace caffe {

template <typename T, Caffe::Brew mode>
struct On {
  using Dtype = T;
  static constexpr Caffe::Brew kMode = mode;
};

using PrecisionsAndDevices =
    testing::Types<On<float, Caffe::CPU>, On<double, Caffe::CPU>,
                   On<float, Caffe::GPU>, On<double, Caffe::GPU>>;

/// Runs in its device's mode, seeded. Without a GPU, GPU cases show as skipped.
template <typename Device>
class DeviceTest : public testing::Test {
 protected:
  void SetUp() override {
    if (Device::kMode == Caffe::GPU && GpuCount() == 0) {
      GTEST_SKIP() << "needs a card, real or simulated";
    }
    Caffe::set_mode(Device::kMode);
    Caffe::set_random_seed(2016);
  }
  void TearDown() override { Caffe::set_mode(Caffe::CPU); }
};

}  // namespace caffe

#endif  // TESTS_CPP_DEVICES_HPP_
