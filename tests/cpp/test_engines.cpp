// Each layer that the engines run, on seeded random shapes.

#include "caffe/engine/graph.hpp"
#include "engine_test.hpp"

namespace caffe {
namespace {

using Devices = testing::Types<On<float, Caffe::CPU>, On<float, Caffe::GPU>>;
TYPED_TEST_SUITE(EngineTest, Devices);

#define DRAW(low, high) this->Between(low, high)

TYPED_TEST(EngineTest, ConvolutionWithGroupsStridesAndDilation) {
  for (int trial = 0; trial < 40; ++trial) {
    const int groups = this->Coin() ? 1 : DRAW(2, 8);
    const int channels = groups * (this->Coin() ? 1 : DRAW(2, 9));
    this->CompareConvolution(
        Text("group: %d num_output: %d kernel_h: %d kernel_w: %d stride_h: %d "
             "stride_w: %d pad_h: %d pad_w: %d dilation: [%d, %d]",
             groups, groups * DRAW(1, 9), DRAW(1, 5), DRAW(1, 5), DRAW(1, 3),
             DRAW(1, 3), DRAW(0, 3), DRAW(0, 3), DRAW(1, 2), DRAW(1, 2)),
        {{DRAW(1, 12), channels, DRAW(9, 24), DRAW(9, 24)},
         {DRAW(1, 4), channels, DRAW(9, 12), DRAW(9, 12)}});
  }
}

TYPED_TEST(EngineTest, ConvolutionInSeveralChunks) {
  this->CompareConvolution("num_output: 20 kernel_size: 3", {{23, 3, 90, 70}});
  this->CompareConvolution("num_output: 16 kernel_size: 3", {{33, 16, 50, 50}});
}

TYPED_TEST(EngineTest, ConvolutionByWinograd) {
  for (int trial = 0; trial < 12; ++trial) {
    // Many tiles of few channels, then few tiles of many.
    const bool wide = trial >= 8;
    const int kernel = trial % 2 ? 3 : 5;
    const int in = 16 * (wide ? DRAW(7, 19) : DRAW(2, 3));
    const int out = 16 * (wide ? DRAW(7, 9) : DRAW(2, 3));
    const int h = wide ? 8 : DRAW(14, 23), w = wide ? 7 : DRAW(14, 23);
    const int pad_h = wide ? kernel / 2 : DRAW(0, 4);
    const int pad_w = wide ? kernel / 2 : DRAW(0, 2);
    const int images = DRAW(9, 10);
    ASSERT_GT(engine::WinogradSpeedup(
                  {images,
                   1,
                   in,
                   out,
                   {h, w},
                   {h + 2 * pad_h - kernel + 1, w + 2 * pad_w - kernel + 1},
                   {kernel, kernel},
                   {1, 1},
                   {pad_h, pad_w},
                   {1, 1}}),
              1);
    this->CompareConvolution(
        Text("num_output: %d kernel_size: %d pad_h: %d pad_w: %d", out, kernel,
             pad_h, pad_w),
        {{images, in, h, w}});
  }
}

TYPED_TEST(EngineTest, ConvolutionOfOnePixel) {
  for (int trial = 0; trial < 12; ++trial) {
    this->CompareConvolution(
        Text("num_output: %d kernel_size: 1 stride_h: %d stride_w: %d",
             DRAW(1, 70), DRAW(1, 2), DRAW(1, 3)),
        {{trial % 3 ? DRAW(17, 18) : DRAW(1, 2), DRAW(1, 40), DRAW(24, 30),
          DRAW(24, 30)}});
  }
}

TYPED_TEST(EngineTest, ConvolutionOfNarrowImages) {
  for (int trial = 0; trial < 8; ++trial) {
    this->CompareConvolution(
        Text("num_output: %d kernel_h: %d kernel_w: 3 stride: 2 pad: %d "
             "dilation: %d",
             DRAW(3, 300), DRAW(1, 4), DRAW(0, 2), DRAW(1, 2)),
        {{trial ? DRAW(1, 9) : 90, DRAW(64, 70), DRAW(7, 12), DRAW(5, 9)}});
  }
}

TYPED_TEST(EngineTest, ConvolutionInRareForms) {
  this->CompareConvolution("num_output: 3 kernel_size: 2", {{2, 3, 4, 5, 6}});
  this->CompareConvolution("num_output: 3 kernel_size: 2", {{2, 3, 7}});
  this->CompareConvolution("num_output: 3 kernel_size: 2 axis: 2",
                           {{2, 3, 4, 5, 6}});
  this->CompareConvolution("num_output: 3 kernel_size: 4 stride: 2",
                           {{2, 3, 3, 6}, {2, 3, 6, 6}});
  this->Compare(LayerText("Convolution",
                          "bottom: 'x1' top: 'z' convolution_param { "
                          "num_output: 4 kernel_size: 3 }"),
                {{2, 3, 6, 5}}, 2);
}

TYPED_TEST(EngineTest, ReLU) {
  this->input_step_ = 0.125;
  for (int trial = 0; trial < 12; ++trial) {
    const string slope =
        this->Coin() ? "" : "relu_param { negative_slope: .1 }";
    this->Compare(LayerText("ReLU", slope, "x0", this->Top()),
                  {this->AnyShape(), this->AnyShape()});
  }
}

TYPED_TEST(EngineTest, PReLU) {
  this->input_step_ = 0.125;
  for (int trial = 0; trial < 24; ++trial) {
    this->Compare(
        LayerText("PReLU",
                  Text("prelu_param { channel_shared: %d }", trial % 4 == 0),
                  "x0", this->Top()),
        {this->AnyShape()});
  }
}

TYPED_TEST(EngineTest, Pooling) {
  this->input_step_ = 0.25;
  for (int trial = 0; trial < 80; ++trial) {
    const int h = DRAW(1, 4), w = DRAW(1, 4);
    const string window =
        trial % 10 < 2
            ? "global_pooling: true"
            : Text(
                  "kernel_h: %d kernel_w: %d stride_h: %d stride_w: %d "
                  "pad_h: %d pad_w: %d round_mode: %s",
                  h, w, DRAW(1, h), DRAW(1, w), DRAW(0, h - 1), DRAW(0, w - 1),
                  this->Coin() ? "CEIL" : "FLOOR");
    this->Compare(LayerText("Pooling", Text("pooling_param { pool: %s %s }",
                                            trial % 2 ? "MAX" : "AVE", window)),
                  {{DRAW(1, 9), DRAW(1, 20), DRAW(4, 40), DRAW(4, 40)},
                   {1, DRAW(1, 8), DRAW(4, 9), DRAW(4, 9)}});
  }
}

TYPED_TEST(EngineTest, BatchNorm) {
  for (int trial = 0; trial < 32; ++trial) {
    Shape shape = this->AnyShape();
    shape[0] += 6;  // Two or three close values would magnify all rounding.
    Shape larger = shape;
    larger[0] += 3;
    this->Compare(
        LayerText("BatchNorm",
                  Text("batch_norm_param { use_global_stats: %d eps: 0.001 "
                       "moving_average_fraction: 0.8 }",
                       trial % 4 == 0),
                  "x0", this->Top()),
        {shape, larger});
  }
}

TYPED_TEST(EngineTest, BatchNormFarFromZero) {
  // E(x^2) - E(x)^2 would be wrong by about a fifth here.
  this->input_mean_ = 1000;
  this->tolerance_ = 2e-3;
  this->Compare(LayerText("BatchNorm", ""), {{16, 5, 6, 6}});
}

TYPED_TEST(EngineTest, Scale) {
  for (int trial = 0; trial < 32; ++trial) {
    Shape shape = this->AnyShape();
    ++shape[0];  // On one image, Caffe's own layer forgets earlier gradients.
    this->Compare(LayerText("Scale",
                            Text("scale_param { bias_term: %d num_axes: %d }",
                                 this->Coin(), trial % 4 ? 1 : -DRAW(0, 1)),
                            "x0", this->Top()),
                  {shape});
  }
}

TYPED_TEST(EngineTest, BatchNormScaleAndReLUAsOnePass) {
  for (int trial = 0; trial < 48; ++trial) {
    Shape shape = this->AnyShape();
    shape[0] += 6;
    const string top = trial % 3 ? "x0" : "y";
    string layers = LayerText("BatchNorm",
                              Text("batch_norm_param { use_global_stats: %d }",
                                   trial % 4 == 0),
                              "x0", top) +
                    LayerText("Scale",
                              Text("scale_param { bias_term: %d num_axes: %d }",
                                   this->Coin(), trial % 7 != 0),
                              top, top);
    if (trial % 5) {
      layers += LayerText("ReLU",
                          Text("relu_param { negative_slope: %g }",
                               0.25 * DRAW(-(top == "y"), 1)),
                          top, top);
    }
    // A pass that stops inside the chain must not run all of it.
    this->forward_stop_ = this->Coin() ? 0 : DRAW(1, 2);
    this->backward_stop_ = this->Coin() ? 0 : DRAW(1, 2);
    this->Compare(layers, {shape});
  }
}

TYPED_TEST(EngineTest, InnerProduct) {
  for (int trial = 0; trial < 16; ++trial) {
    const Shape shape = this->AnyShape();
    this->Compare(
        LayerText(
            "InnerProduct",
            Text(
                "inner_product_param { num_output: %d bias_term: %d axis: %d }",
                DRAW(1, 40), this->Coin(), trial % 4 ? 1 : -1)),
        {shape});
  }
}

TYPED_TEST(EngineTest, Softmax) {
  this->input_mean_ = 200;  // Overflows unless the largest is subtracted.
  this->tolerance_ = 1e-6;
  for (int trial = 0; trial < 12; ++trial) {
    this->Compare(LayerText("Softmax", Text("softmax_param { axis: %d }",
                                            trial % 3 ? -1 : 1)),
                  {this->AnyShape()});
  }
}

TYPED_TEST(EngineTest, EltwiseAndSplit) {
  for (int trial = 0; trial < 12; ++trial) {
    const int terms = DRAW(2, 4);
    string bottoms, weights = "coeff: 0.5";
    for (int i = 1; i < terms; ++i) {
      bottoms += Text("bottom: 'x%d' ", DRAW(0, 1));
      weights += Text(" coeff: %d", DRAW(-2, 2));
    }
    if (this->Coin()) bottoms += "eltwise_param { " + weights + " }";
    this->Compare(LayerText("Eltwise", bottoms), {this->AnyShape()}, 2);
  }
  this->Compare(LayerText("Split", ""), {{3, 5}});
}

TYPED_TEST(EngineTest, WhatIsLeftToCaffe) {
  const Shape shape{3, 4, 5, 6};
  this->Compare(LayerText("Scale", "bottom: 'x1' scale_param { axis: 0 }"),
                {shape}, 2);
  this->Compare(
      LayerText("Eltwise", "bottom: 'x1' eltwise_param { operation: PROD }"),
      {shape}, 2);
  this->Compare(
      LayerText("InnerProduct",
                "inner_product_param { num_output: 7 transpose: true }"),
      {shape});
  this->Compare(
      LayerText("Pooling", "top: 'mask' pooling_param { kernel_size: 2 }"),
      {shape});
}

TEST(EngineChoice, LayersRunAsOneWhereNobodyCanLook) {
  const string layers =
      LayerText("Convolution",
                "convolution_param { num_output: 3 kernel_size: 1 }") +
      LayerText("BatchNorm", "batch_norm_param { use_global_stats: true }",
                "y") +
      LayerText("Scale", "", "y") +
      LayerText("Eltwise", "bottom: 'x1'", "y", "z") +
      LayerText("ReLU", "", "z", "z") + LayerText("TanH", "", "z", "out");
  const auto device = engine::MakeCpuDevice();
  const auto length = [&](int first, Phase phase,
                          std::optional<std::vector<int>> kept) {
    const auto net = Build(layers, 2, {2, 3, 4, 4}, "DEFAULT", phase);
    const engine::Graph graph(*net, *device, engine::Type::kFloat, kept);
    return engine::Fuse(graph, first, 6).last - first + 1;
  };
  const std::vector<int> none, y{2};
  EXPECT_EQ(length(2, TRAIN, none), 1);
  EXPECT_EQ(length(3, TRAIN, {}), 2);
  EXPECT_EQ(length(3, TRAIN, none), 4);
  EXPECT_EQ(length(2, TEST, y), 3);
  EXPECT_EQ(length(2, TEST, none), 5);
}

TEST(EngineSchedule, FreesAndOverwritesByLifetime) {
  const auto device = engine::MakeCpuDevice();
  engine::Schedule schedule;
  const LayerParameter layer;
  engine::Emitter e{schedule, *device, 0, layer};
  e.trains = true;
  std::vector<engine::Value> t;
  for (int i = 0; i < 5; ++i) t.push_back(e.Temporary({1, 1, 25}, {}));
  e.Emit("first", {}, {{t[0]}}, [] {});
  e.Emit("keeps a saved input", {e.Save(t[0])}, {{t[1], {t[0]}}}, [] {});
  e.Emit("is not needed", {t[1]}, {{t[4]}}, [] { FAIL(); });
  e.Emit("keeps a live input", {t[1]}, {{t[2], {t[1]}}}, [] {});
  e.Emit("overwrites", {t[1], t[2]}, {{t[3], {t[2]}}},
         [&] { EXPECT_EQ(t[3]->address, t[2]->address); });
  schedule.AssignMemory({t[3]}, false);
  EXPECT_EQ(schedule.instructions.size(), 4);
  EXPECT_EQ(schedule.peak(), 300);
  EXPECT_EQ(schedule.growth(), 200);
  schedule.Run(device->pool);
  for (int i = 0; i < 5; ++i) EXPECT_EQ(bool(t[i]->memory), i == 3);
}

TEST(EnginePool, LendsWhatWasReturned) {
  size_t allocated = 0;
  engine::MemoryPool pool([&](size_t size) {
    allocated += size;
    return engine::Memory(std::malloc(size), std::free);
  });
  std::minstd_rand random(1);
  std::vector<std::pair<engine::Memory, size_t>> live(8);
  for (int i = 0; i < 2000; ++i) {
    auto& [memory, size] = live[random() % live.size()];
    size = random() % (1 << 20);
    memory = pool.Borrow(size);
    const char* start = static_cast<char*>(memory.get());
    for (const auto& [other, length] : live) {
      const char* from = static_cast<char*>(other.get());
      ASSERT_TRUE(&other == &memory || from >= start + size ||
                  from + length <= start);
    }
  }
  EXPECT_LE(allocated, 20 << 20);  // Of the gigabyte that was borrowed.
}

TEST(EngineChoice, CaffeIsThereWhenAskedFor) {
  const string layers =
      LayerText(
          "Convolution",
          "convolution_param { num_output: 1 kernel_size: 1 engine: %1% }") +
      LayerText("ReLU", "relu_param { engine: %1% }", "y") +
      LayerText("Pooling", "pooling_param { kernel_size: 2 engine: %1% }", "y",
                "z");
  const Shape shape{1, 1, 2, 2};
  EXPECT_EQ(EnginesIn(*Build(Text(layers, "CAFFE"), 1, shape, "")), 0);
  EXPECT_EQ(EnginesIn(*Build(Text(layers, "DEFAULT"), 1, shape, "")), 3);
  EXPECT_EQ(EnginesIn(*Build(Text(layers, "CUDNN"), 1, shape, "")), 3);
  EXPECT_EQ(EnginesIn(*Build(Text(layers, "DEFAULT"), 1, shape, "caffe")), 0);
  EXPECT_THROW(Build(Text(layers, "DEFAULT"), 1, shape, "fast"), Error);
  unsetenv("CAFFE_ENGINE");
}

}  // namespace
}  // namespace caffe
