// The source of the engines' CUDA kernels, emulated, against the CPU's.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "../../src/caffe/engines/cpu_device.cpp"
#include "../../src/caffe/engines/gpu/gpu_device.cu"

namespace caffe::engines {

// The convolutions are the libraries' work, and take no part here.
std::unique_ptr<Convolver> MakeCpuConvolver(const ConvShape&) { return {}; }
std::unique_ptr<Convolver> MakeCudnnConvolver(const ConvShape&) { return {}; }

void* GpuScratch(size_t size) {
  static std::vector<float> buffer;
  buffer.assign(size / sizeof(float), NAN);
  return buffer.data();
}

namespace {

using Values = std::vector<float>;

Values Draw(std::minstd_rand& random, int count, float mean = 0) {
  Values values(count);
  std::uniform_real_distribution<float> draw(mean - 1, mean + 1);
  for (float& value : values) value = draw(random);
  return values;
}

/// `work` takes a device and returns its results.
template <typename Work>
void ExpectSameOnBoth(const Work& work) {
  const std::vector<Values> expected = work(CpuDevice());
  for (const bool backwards : {false, true}) {
    emulation::backwards = backwards;
    const std::vector<Values> found = work(GpuDevice());
    for (size_t k = 0; k < expected.size(); ++k) {
      for (size_t i = 0; i < expected[k].size(); ++i) {
        ASSERT_NEAR(found[k][i], expected[k][i],
                    1e-4 * (1 + std::abs(expected[k][i])))
            << "result " << k << ", value " << i;
      }
    }
  }
}

TEST(EmulatedEngines, BatchNormScaleAndReLU) {
  // Part of a block, several blocks for a channel, and many channels.
  for (const ChannelLayout layout :
       {ChannelLayout{7, 3, 1}, {5, 2, 701}, {2, 260, 3}}) {
    for (int form = 0; form < (layout.channels < 100 ? 4 : 1); ++form) {
      const bool measured = form % 2 == 0, tail = form < 2;
      SCOPED_TRACE(testing::Message()
                   << layout.channels << " channels, form " << form);
      ExpectSameOnBoth([&](const Device& device) -> std::vector<Values> {
        std::minstd_rand random(1);
        const int count = layout.count(), c = layout.channels;
        Values x = Draw(random, count, 2), dy = Draw(random, count, 0.2),
               z(count);
        Values mean(c), variance(c), weight{1.5};
        Values means = Draw(random, c, 3), variances = Draw(random, c, 2);
        Values scale = Draw(random, c), bias = Draw(random, c);
        Values scale_diff = Draw(random, c), bias_diff = Draw(random, c);
        if (measured) {
          device.Measure(layout, x.data(), mean.data(), variance.data(),
                         {means.data(), variances.data(), weight.data(), 0.9});
        } else {
          device.Average(c, means.data(), weight.data(), mean.data());
          device.Average(c, variances.data(), weight.data(), variance.data());
        }
        ChannelMap map{mean.data(), variance.data(), 0.01};
        ChannelDiffs diffs{dy.data()};
        if (tail) {
          map = {mean.data(),  variance.data(), 0.01,
                 scale.data(), bias.data(),     0.25};
          diffs = {dy.data(), scale_diff.data(), bias_diff.data()};
        }
        // A convolution's bias gradient.
        device.MapBackward(layout, {}, false, nullptr, dy.data(),
                           {nullptr, nullptr, bias_diff.data()});
        device.Map(layout, map, x.data(), z.data(), x.data());
        device.MapBackward(layout, map, measured,
                           measured || tail ? z.data() : nullptr, dy.data(),
                           diffs);
        return {x,      z,     dy,        mean,       variance,
                weight, means, variances, scale_diff, bias_diff};
      });
    }
  }
}

TEST(EmulatedEngines, SgdOverMoreParametersThanOneLaunchTakes) {
  ExpectSameOnBoth([](const Device& device) {
    std::minstd_rand random(1);
    std::vector<Values> arrays(3 * 66);
    std::vector<SgdUpdate> updates;
    for (int i = 0; i < 66; ++i) {
      const int count = i < 65 ? 3 * i : 5000;
      for (int k = 0; k < 3; ++k) arrays[3 * i + k] = Draw(random, count);
      updates.push_back({arrays[3 * i].data(), arrays[3 * i + 1].data(),
                         arrays[3 * i + 2].data(), count, 0.9, 0.1, 0.5,
                         i % 2 * 0.1f});
    }
    device.Update(updates);
    return arrays;
  });
}

}  // namespace
}  // namespace caffe::engines
