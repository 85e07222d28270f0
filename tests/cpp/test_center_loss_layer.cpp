#include <google/protobuf/text_format.h>

#include <random>

#include "caffe/filler.hpp"
#include "caffe/layers/center_loss_layer.hpp"
#include "caffe/test/test_gradient_check_util.hpp"
#include "devices.hpp"

namespace caffe {
namespace {

/// A layer with random features, labels and centers, and a loss weight of 3.7.
template <typename Dtype>
struct Rig {
  Rig(const vector<int>& shape, int rows, int classes, const string& settings,
      const string& extra = "") {
    LayerParameter param;
    CHECK(google::protobuf::TextFormat::ParseFromString(
        "phase: TRAIN loss_weight: 3.7 " + extra + " center_loss_param { " +
            settings + " center_filler { type: 'gaussian' } }",
        &param));
    param.mutable_center_loss_param()->set_num_output(classes);
    features.Reshape(shape);
    labels.Reshape({rows});
    std::mt19937 random(1);
    std::normal_distribution<Dtype> normal;
    std::generate_n(features.mutable_cpu_data(), features.count(),
                    [&] { return normal(random); });
    std::generate_n(labels.mutable_cpu_data(), rows,
                    [&] { return random() % classes; });
    Caffe::set_random_seed(2);
    layer.reset(new CenterLossLayer<Dtype>(param));
    layer->SetUp(bottom, top);
  }

  void Pass() {
    layer->Forward(bottom, top);
    layer->Backward(top, {true, false}, bottom);
  }

  Blob<Dtype>& table() { return *layer->blobs()[0]; }
  vector<Dtype> centers() {
    return {table().cpu_data(), table().cpu_data() + table().count()};
  }
  /// The loss, the gradient and the centers, end to end.
  vector<Dtype> results() {
    vector<Dtype> all = centers();
    all.insert(all.end(), features.cpu_diff(),
               features.cpu_diff() + features.count());
    all.push_back(loss.cpu_data()[0]);
    return all;
  }

  Blob<Dtype> features, labels, loss;
  vector<Blob<Dtype>*> bottom{&features, &labels}, top{&loss};
  std::unique_ptr<CenterLossLayer<Dtype>> layer;
};

template <typename Device>
class CenterLossTest : public DeviceTest<Device> {
 protected:
  using Dtype = typename Device::Dtype;
  static constexpr bool kDouble = sizeof(Dtype) == 8;

  void CheckGradient(Rig<Dtype>&& rig) {
    // Below 1 the checker's tolerance is absolute, so it has to be tight.
    GradientChecker<Dtype> checker(kDouble ? 1e-5 : 1e-2,
                                   kDouble ? 1e-7 : 1e-3);
    const vector<Dtype> before = rig.centers();
    checker.CheckGradient(rig.layer.get(), rig.bottom, rig.top, 0);
    EXPECT_GT(rig.features.asum_diff(), 1);
    checker.CheckGradientExhaustive(rig.layer.get(), rig.bottom, rig.top, 0);
    EXPECT_EQ(rig.centers(), before);
  }

  void ExpectClose(const vector<Dtype>& found, const vector<Dtype>& expected) {
    ASSERT_EQ(found.size(), expected.size());
    for (size_t i = 0; i < found.size(); ++i) {
      const double scale = std::max<double>(1, std::abs(expected[i]));
      ASSERT_NEAR(found[i], expected[i], (kDouble ? 1e-12 : 2e-5) * scale) << i;
    }
  }
};
TYPED_TEST_SUITE(CenterLossTest, PrecisionsAndDevices);

TYPED_TEST(CenterLossTest, Gradient) {
  this->CheckGradient({{6, 3, 2}, 6, 4, ""});
}

TYPED_TEST(CenterLossTest, GradientWithMarginAndIgnoredRows) {
  this->CheckGradient(
      {{9, 5}, 9, 3, "margin: 1", "loss_param { ignore_label: 1 }"});
}

TYPED_TEST(CenterLossTest, GradientOfL1) {
  this->CheckGradient({{3, 3}, 3, 2, "distance_type: 'L1'"});
}

TYPED_TEST(CenterLossTest, GradientOfTimeSteps) {
  this->CheckGradient({{3, 2, 4}, 6, 4, "axis: 2"});
}

TYPED_TEST(CenterLossTest, GradientOfPixels) {
  this->CheckGradient({{2, 3, 2, 2}, 8, 4, ""});
}

TYPED_TEST(CenterLossTest, WorkedExample) {
  Rig<typename TypeParam::Dtype> rig({2, 1}, 2, 2, "");
  rig.features.mutable_cpu_data()[0] = 3;
  rig.features.mutable_cpu_data()[1] = 5;
  std::fill_n(rig.labels.mutable_cpu_data(), 2, 1);
  std::fill_n(rig.table().mutable_cpu_data(), 2, 1);
  rig.Pass();
  rig.layer->state()->Commit();
  // The residuals are 2 and 4, and the center moves by 0.5 * 6 / (1 + 2).
  this->ExpectClose(rig.results(), {1, 2, 3.7f, 2 * 3.7f, 5});
  EXPECT_EQ(rig.table().diff()->head(), SyncedMemory::UNINITIALIZED);
}

TYPED_TEST(CenterLossTest, RefusedBatchStagesNothing) {
  Rig<typename TypeParam::Dtype> rig({4, 2}, 4, 3, "");
  const auto before = rig.centers();
  for (const float label : {-1.f, 3.f, 0.5f, 1e20f, NAN}) {
    rig.labels.mutable_cpu_data()[3] = label;
    EXPECT_THROW(rig.Pass(), Error) << label;
    EXPECT_THROW(rig.layer->Backward(rig.top, {true, false}, rig.bottom),
                 Error);
  }
  rig.layer->state()->Commit();
  EXPECT_EQ(rig.centers(), before);
}

// A step can reach the centers by several routes. Each must give what the
// CPU's plain one gives, and the same bits every time.
TYPED_TEST(CenterLossTest, EveryRouteAgreesWithTheCpu) {
  enum Route { kPlain, kMerged, kTwoPasses };
  const struct {
    vector<int> shape;
    int rows, classes;
  } cases[] = {{{1, 1}, 1, 2},          {{37, 2}, 37, 5},
               {{200, 531}, 200, 150},  {{5000, 33}, 5000, 3},
               {{4200, 7}, 4200, 9000}, {{3, 45, 37, 23}, 2553, 6}};
  for (const auto& c : cases) {
    const auto run = [&](Caffe::Brew mode, Route route) {
      Caffe::set_mode(mode);
      Rig<typename TypeParam::Dtype> rig(c.shape, c.rows, c.classes,
                                         "margin: 0.5 init: FIRST_BATCH",
                                         "loss_param { ignore_label: 0 }");
      std::fill_n(rig.table().mutable_cpu_data(), rig.table().count() / 2, 0);
      LayerState& state = *rig.layer->state();
      for (int step = 0; step < 2; ++step) {
        rig.Pass();
        if (route == kMerged) state.Merge({"", state.Export()});
        if (route == kTwoPasses) rig.Pass();
        state.Commit();
      }
      return rig.results();
    };
    for (const Route route : {kPlain, kMerged, kTwoPasses}) {
      SCOPED_TRACE(testing::Message() << c.rows << " rows, route " << route);
      const auto found = run(TypeParam::kMode, route);
      this->ExpectClose(found,
                        run(Caffe::CPU, route == kTwoPasses ? route : kPlain));
      EXPECT_TRUE(found == run(TypeParam::kMode, route));
    }
  }
}

}  // namespace
}  // namespace caffe
