// The engine's CUDA kernels against the CPU's.
#include <cmath>
#include <random>

#include "caffe/engine/device.hpp"
#include "kernel_test.hpp"

namespace caffe {
namespace engine {
namespace {

using kernels::Pinned;
using kernels::WaitForCard;
using Values = Pinned<float>;
using EngineKernels = kernels::KernelTest;

Values Draw(std::minstd_rand& random, int count, float mean = 0) {
  Values values(count);
  std::uniform_real_distribution<float> draw(mean - 1, mean + 1);
  for (float& value : values) value = draw(random);
  return values;
}

/// `work` takes a device and returns its results, once it has submitted them.
template <typename Work>
void ExpectSameOnBoth(Type type, const Work& work) {
  const std::vector<Values> expected = work(*MakeCpuDevice());
  const float tolerance = type == Type::kFloat ? 1e-4 : 1e-2;
  bool graphs = true;
  kernels::InEitherThreadOrder([&] {
    const std::vector<Values> found = work(*MakeGpuDevice(graphs = !graphs));
    for (size_t k = 0; k < expected.size(); ++k) {
      for (size_t i = 0; i < expected[k].size(); ++i) {
        ASSERT_NEAR(found[k][i], expected[k][i],
                    tolerance * (1 + std::abs(expected[k][i])))
            << "result " << k << ", value " << i;
      }
    }
  });
}

/// Images in Caffe's form, and their copy in the form that a kernel takes.
struct Images {
  Images(Device& device, Values start, Transposition shape)
      : device(device),
        values(std::move(start)),
        shape(shape),
        own(device.pool.Borrow(values.size() * sizeof(float))) {
    device.Transpose(shape, values.data(), get());
  }

  void* get() const { return own.get(); }
  Values Fetch() {
    device.Transpose(
        {shape.matrices, shape.columns, shape.rows, shape.to, shape.from},
        get(), values.data());
    device.Submit();
    WaitForCard();
    return values;
  }

  Device& device;
  Values values;
  Transposition shape;
  Memory own;
};

TEST_F(EngineKernels, BatchNormScaleSumAndRectifier) {
  // Part of a block, several blocks for a channel, many channels, and one.
  const Transposition layouts[] = {
      {7, 3, 1}, {3, 2, 1901}, {2, 35, 301}, {3, 1, 9001}};
  for (int form = 0; form < 16; ++form) {
    Transposition shape = layouts[form / 4];
    const bool measured = form % 2 == 0, tail = form % 4 < 2;
    const Type type = form % 3 == 2 ? Type::kBfloat : Type::kFloat;
    SCOPED_TRACE(testing::Message() << "form " << form);
    ExpectSameOnBoth(type, [&](Device& device) -> std::vector<Values> {
      std::minstd_rand random(1);
      shape.to = type;
      const ChannelLayout layout{shape.matrices * shape.columns, shape.rows,
                                 type};
      const int count = layout.count(), c = layout.channels;
      Images x(device, Draw(random, count, 2), shape);
      Images dy(device, Draw(random, count, 0.2), shape);
      Images y(device, Draw(random, count), shape);
      Values mean(c), variance(c), weight{1.5};
      Values means = Draw(random, c, 3), variances = Draw(random, c, 2);
      Values scale = Draw(random, c), bias = Draw(random, c);
      Values slopes = Draw(random, c), sums = Draw(random, 3 * c);
      if (measured) {
        device.BatchStatistics(
            layout, x.get(), mean.data(), variance.data(),
            {means.data(), variances.data(), weight.data(), 0.9});
      } else {
        device.ReadStatistics(c, means.data(), variances.data(), weight.data(),
                              mean.data(), variance.data());
      }
      ChannelMap map{mean.data(), variance.data()};
      map.eps = 0.01;
      ChannelDiffs diffs{dy.get()};
      if (tail) {
        map.scale = scale.data();
        map.bias = bias.data();
        map.slopes = slopes.data();
        diffs = {dy.get(), &sums[0], &sums[c], &sums[2 * c]};
      }
      // A convolution's bias gradient.
      device.MapBackward(layout, {}, false, dy.get(), dy.get(),
                         {nullptr, nullptr, &sums[c]});
      device.Map(layout, map, x.get(), tail ? y.get() : nullptr, y.get());
      if (tail && form / 4 % 2) {  // A ReLU after the sum, and dx over x.
        map.slopes = nullptr;
        map.activation.a = 0.25;
        diffs = {x.get(), &sums[0], &sums[c], nullptr, y.get(), dy.get()};
      }
      device.MapBackward(layout, map, measured, x.get(), dy.get(), diffs);
      return {x.Fetch(), y.Fetch(), dy.Fetch(), mean, variance,
              weight,    means,     variances,  sums};
    });
  }
}

TEST_F(EngineKernels, PoolingAndCopyingRows) {
  // The second axis ends in a window that lies wholly outside.
  const PoolingAxis rows{7, 4, 3, 2, 1}, columns{6, 3, 2, 3, 0};
  for (int form = 0; form < 4; ++form) {
    const Type type = form < 2 ? Type::kFloat : Type::kBfloat;
    const PoolingShape s{
        PoolingShape::Kind(form % 2), 2, 35, rows, columns, type};
    ExpectSameOnBoth(type, [&](Device& device) -> std::vector<Values> {
      std::minstd_rand random(1);
      const auto images = [&](int pixels) {
        return Images(device, Draw(random, 2 * 35 * pixels),
                      {2, 35, pixels, Type::kFloat, type});
      };
      Images x = images(42), y = images(12), dy = images(12), dx = images(42);
      Pinned<Argmax> argmax(2 * 35 * 12);
      device.PoolingForward(s, x.get(), y.get(), argmax.data());
      device.PoolingBackward(s, dy.get(), argmax.data(), dx.get());
      device.CopyRows(type, 20, 9, y.get(), 11, x.get(), 35);
      return {x.Fetch(), y.Fetch(), dx.Fetch()};
    });
  }
}

TEST_F(EngineKernels, FiltersReturnToCaffesOrderAndAddUp) {
  Values from{1, 2, 3, 4, 5, 6}, to(6, 10);
  MakeGpuDevice(false)->Transpose({1, 2, 3, Type::kFloat, Type::kFloat, true},
                                  from.data(), to.data());
  WaitForCard();
  EXPECT_EQ(to, (Values{11, 14, 12, 15, 13, 16}));
}

TEST_F(EngineKernels, OnlyTheSameWorkIsReplayed) {
  const auto device = MakeGpuDevice(true);
  Values total{0}, one{1}, two{2};
  const auto add = [&](const Values& term) {
    for (int i = 0; i < 5; ++i) {
      device->Map({1, 1}, {}, total.data(), term.data(), total.data());
    }
  };
  for (const Values* term : {&one, &one, &two, &one}) {
    const float before = total[0];
    add(*term);
    WaitForCard();
    EXPECT_EQ(total[0], before);
    device->Submit();
    WaitForCard();
    EXPECT_EQ(total[0], before + 5 * (*term)[0]);
  }
  add(one);
  device->Discard();
  device->Submit();
  WaitForCard();
  EXPECT_EQ(total[0], 25);
}

}  // namespace
}  // namespace engine
}  // namespace caffe
