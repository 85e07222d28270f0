// Each CPU convolver against the definition, in both types.

#include <gtest/gtest.h>
#include <omp.h>

#include <cmath>
#include <random>
#include <vector>

#include "caffe/engine/device.hpp"

namespace caffe::engine {
namespace {

using Values = std::vector<double>;

/// Values of either type, between NaNs that show any read or write outside.
class Array {
 public:
  Array(const Values& values, Type type)
      : type_(type), size_(values.size()), room_(size_ + 2 * kGuard) {
    WithType(type, [&](auto value) {
      auto* all = reinterpret_cast<decltype(value)*>(room_.data());
      for (size_t i = 0; i < room_.size(); ++i) {
        Store(i - kGuard < size_ ? values[i - kGuard] : NAN, all[i]);
      }
    });
  }

  void* get() { return At(room_.data(), type_, kGuard); }
  float* floats() { return static_cast<float*>(get()); }

  /// Relative to the length of `expected`.
  double Gap(const Values& expected) {
    double gap = 0, length = 1e-9;
    WithType(type_, [&](auto value) {
      const auto* own = static_cast<decltype(value)*>(get());
      for (size_t i = 0; i < size_; ++i) {
        gap += std::pow(Load(own[i]) - expected[i], 2);
        length += expected[i] * expected[i];
      }
      EXPECT_TRUE(std::isnan(Load(own[-1])) && std::isnan(Load(own[size_])));
    });
    return std::sqrt(gap / length);
  }

 private:
  static constexpr size_t kGuard = 64;
  Type type_;
  size_t size_;
  std::vector<float> room_;
};

/// Calls body(index in x, in w, in y) for each product.
template <typename Body>
void ForEachProduct(const ConvShape& s, const Body& body) {
  const int in = s.in_channels / s.groups, out = s.out_channels / s.groups;
  const int taps = s.kernel[0] * s.kernel[1], pixels = s.out[0] * s.out[1];
  for (int pixel = 0; pixel < s.images * pixels; ++pixel) {
    for (int tap = 0; tap < taps; ++tap) {
      const int h = pixel % pixels / s.out[1] * s.stride[0] - s.pad[0] +
                    tap / s.kernel[1] * s.dilation[0];
      const int w = pixel % s.out[1] * s.stride[1] - s.pad[1] +
                    tap % s.kernel[1] * s.dilation[1];
      if (h < 0 || h >= s.in[0] || w < 0 || w >= s.in[1]) continue;
      const int x = ((pixel / pixels * s.in[0] + h) * s.in[1] + w);
      for (int o = 0; o < s.out_channels; ++o) {
        for (int i = 0; i < in; ++i) {
          body(x * s.in_channels + o / out * in + i, (o * in + i) * taps + tap,
               pixel * s.out_channels + o);
        }
      }
    }
  }
}

class Convolvers : public testing::Test {
 protected:
  void TearDown() override { omp_set_num_threads(threads_); }

  int Between(int low, int high) {
    return std::uniform_int_distribution(low, high)(random_);
  }
  Pair Two(int low, int high) {
    return {Between(low, high), Between(low, high)};
  }

  /// Fills in the output's size, and tries training and inference.
  void Check(ConvolverMaker make, ConvShape s, double bfloat_gap = 0.005) {
    for (int i = 0; i < 2; ++i) {
      const int span = s.dilation[i] * (s.kernel[i] - 1) + 1;
      s.out[i] = (s.in[i] + 2 * s.pad[i] - span) / s.stride[i] + 1;
    }
    omp_set_num_threads(Between(1, 6));
    SCOPED_TRACE(testing::PrintToString(s.key()) + " on " +
                 std::to_string(omp_get_max_threads()) + " threads");
    s.bias = true;
    const Values x = Draw(s.images * s.in_image()), w = Draw(s.weights());
    const Values dy = Draw(s.images * s.out_image()), b = Draw(s.out_channels);
    Values y(dy.size()), finished(dy.size()), dx(x.size()), dw = w;
    ForEachProduct(s, [x = x.data(), w = w.data(), dy = dy.data(), y = y.data(),
                       dx = dx.data(), dw = dw.data()](int i, int j, int k) {
      y[k] += x[i] * w[j];
      dx[i] += dy[k] * w[j];
      dw[j] += dy[k] * x[i];
    });
    for (size_t k = 0; k < y.size(); ++k) {
      y[k] += b[k % b.size()];
      finished[k] = std::max(y[k] + dy[k], (y[k] + dy[k]) / 4);
    }
    for (const Type type : {Type::kFloat, Type::kBfloat}) {
      if (type == Type::kBfloat && !device_->has_bfloat()) continue;
      const double most = type == Type::kFloat ? 1e-5 : bfloat_gap;
      Array in(x, type), diff(dy, type), out(dy, type), back(x, type);
      Array weights(w, Type::kFloat), sums(w, Type::kFloat),
          bias(b, Type::kFloat);
      ConvShape shape = s;
      shape.type = type;
      const auto trainer = make(shape);
      trainer->Forward(in.get(), weights.floats(), bias.floats(), out.get());
      EXPECT_LT(out.Gap(y), most);
      trainer->Backward(in.get(), weights.floats(), diff.get(), back.get(),
                        false, sums.floats());
      EXPECT_LT(back.Gap(dx), most);
      EXPECT_LT(sums.Gap(dw), most);
      if (trainer->can_add()) {
        trainer->Backward(nullptr, weights.floats(), diff.get(), back.get(),
                          true, nullptr);
        Values twice = dx;
        for (double& value : twice) value *= 2;
        EXPECT_LT(back.Gap(twice), most);
      }

      shape.packed = shape.adds = true;
      shape.activation.a = 0.25;
      PackedWeights packed(device_->pool, [&] {
        return std::vector<float>(w.begin(), w.end());
      });
      const auto server = make(shape);
      server->Pack(packed);
      server->Forward(in.get(), nullptr, bias.floats(), diff.get());
      EXPECT_LT(diff.Gap(finished), most);
    }
  }

 private:
  Values Draw(int64_t count) {
    Values values(count);
    for (double& value : values) value = Between(-999, 999) / 1024.0;
    return values;
  }

  std::minstd_rand random_{2016};
  int threads_ = omp_get_max_threads();
  std::unique_ptr<Device> device_ = MakeCpuDevice();
};

constexpr Pair kOnes{1, 1};

TEST_F(Convolvers, PointwiseWithRaggedGroups) {
  for (int trial = 0; trial < 30; ++trial) {
    const int groups = Between(1, 3);
    Check(MakeGemmConvolver, {Between(1, 4),
                              groups,
                              groups * Between(1, 80),
                              groups * Between(1, 80),
                              Two(1, 9),
                              {},
                              kOnes,
                              Two(1, 2),
                              {},
                              kOnes});
  }
}

TEST_F(Convolvers, PointwiseInSeveralBlocks) {
  // Deep sums, few rows for many columns, and more rows than a chunk has.
  const int shapes[][4] = {
      {1, 1101, 70, 5}, {1, 300, 333, 3}, {7, 260, 9, 15}, {1, 20, 1100, 6}};
  for (const auto& [images, in, out, side] : shapes) {
    Check(MakeGemmConvolver,
          {images, 1, in, out, {side, side}, {}, kOnes, kOnes, {}, kOnes});
  }
}

TEST_F(Convolvers, PointwiseWithAnOddNumberOfOutputs) {
  Check(MakeCpuConvolver, {1, 1, 5, 3, {10, 3}, {}, kOnes, kOnes, {}, kOnes});
}

TEST_F(Convolvers, AnyKernel) {
  for (int trial = 0; trial < 30; ++trial) {
    Check(trial % 5 ? MakeGemmConvolver : MakeCpuConvolver,
          {Between(1, 3),
           1,
           trial % 2 ? Between(1, 9) : Between(10, 70),
           Between(1, 20),
           Two(7, 10),
           {},
           Two(1, 4),
           Two(1, 3),
           Two(0, 3),
           Two(1, 2)});
  }
}

TEST_F(Convolvers, GroupsAndDepthwise) {
  for (int trial = 0; trial < 60; ++trial) {
    const bool depthwise = trial % 3;
    const int groups = Between(2, depthwise ? 40 : 5);
    Check(depthwise ? MakeDepthwiseConvolver : MakeGemmConvolver,
          {Between(1, 3),
           groups,
           groups * (depthwise ? 1 : Between(1, 5)),
           groups * (depthwise ? 1 : Between(1, 5)),
           Two(15, 24),
           {},
           Two(1, 8),
           Two(1, 3),
           Two(0, 4),
           trial % 4 ? kOnes : Two(1, 2)});
  }
}

TEST_F(Convolvers, Winograd) {
  for (int trial = 0; trial < 16; ++trial) {
    // Many tiles of few channels, then few tiles of many.
    const bool wide = trial >= 10;
    const int kernel = trial % 2 ? 3 : 5, most = wide ? 9 : 2;
    Check(MakeWinogradConvolver,
          {wide ? 1 : Between(3, 5),
           1,
           16 * Between(1, most),
           16 * Between(1, most),
           wide ? Two(5, 6) : Two(6, 14),
           {},
           {kernel, kernel},
           kOnes,
           Two(0, wide ? 2 : 5),
           kOnes},
          kernel == 3 ? 0.02 : 0.005);
  }
}

TEST_F(Convolvers, WinogradWithAStride) {
  for (int trial = 0; trial < 12; ++trial) {
    const int most = trial < 9 ? 2 : 7;
    Check(MakeWinogradConvolver,
          {Between(1, 4),
           1,
           16 * Between(1, most),
           16 * Between(1, most),
           Two(2, trial < 9 ? 19 : 9),
           {},
           {3, 3},
           {2, 2},
           Two(1, 3),
           kOnes},
          0.01);
  }
}

}  // namespace
}  // namespace caffe::engine
