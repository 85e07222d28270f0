// Gradient checks of the layers in docs/losses.md.
#include <google/protobuf/text_format.h>

#include <random>

#include "caffe/layer_factory.hpp"
#include "caffe/test/test_gradient_check_util.hpp"
#include "devices.hpp"

namespace caffe {
namespace {

template <typename Device>
class ObjectiveGradients : public DeviceTest<Device> {
 protected:
  using Dtype = typename Device::Dtype;
  static constexpr bool kDouble = sizeof(Dtype) == 8;

  /// Checks every value of every top, for a first bottom in (-1, 1).
  void Check(const string& layer_text, const vector<int>& shape,
             const vector<Dtype>& labels = {}, int tops = 1) {
    SCOPED_TRACE(layer_text);
    LayerParameter param;
    ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(
        "phase: TRAIN " + layer_text, &param));
    Blob<Dtype> x(shape), y, outputs[2];
    // The values keep clear of 0, where L1 has a kink, and of -1 and 1.
    std::mt19937 random(3);
    std::generate_n(x.mutable_cpu_data(), x.count(), [&] {
      const Dtype size = 0.1 + random() % 800 / 1000.0;
      return random() % 2 ? size : -size;
    });
    vector<Blob<Dtype>*> bottom{&x}, top;
    if (!labels.empty()) {
      y.Reshape({shape[0], int(labels.size()) / shape[0]});
      std::copy(labels.begin(), labels.end(), y.mutable_cpu_data());
      bottom.push_back(&y);
    }
    for (int i = 0; i < tops; ++i) top.push_back(&outputs[i]);
    GradientChecker<Dtype> checker(kDouble ? 1e-5 : 2e-3,
                                   kDouble ? 1e-7 : 2e-3);
    const auto layer = LayerRegistry<Dtype>::CreateLayer(param);
    checker.CheckGradientExhaustive(layer.get(), bottom, top, 0);
    // On a GPU, the softmax loss's last Forward has cleared the gradient.
    vector<bool> wanted(bottom.size());
    wanted[0] = true;
    layer->Backward(top, wanted, bottom);
    EXPECT_GT(x.asum_diff(), 0);
  }
};

TYPED_TEST_SUITE(ObjectiveGradients, PrecisionsAndDevices);

TYPED_TEST(ObjectiveGradients, Normalize) {
  for (const string settings : {"", "coeff: 2.5 eps: 0.1", "per_sample: true",
                                "normalize_type: 'L1'"}) {
    this->Check(
        "type: 'Normalize' normalize_param { bp_norm: true " + settings + " }",
        {2, 3, 2}, {}, 2);
  }
}

TYPED_TEST(ObjectiveGradients, Classifier) {
  for (const string settings : {"", "unit_rows: true", "bias_term: true",
                                "unit_rows: true bias_term: true"}) {
    const string layer =
        "type: 'Classifier' classifier_param { num_output: 5 " + settings +
        " }";
    this->Check(layer, {3, 4});
  }
}

TYPED_TEST(ObjectiveGradients, Margin) {
  for (const string settings : {"", "only_above_margin: true", "type: ANGLE",
                                "type: ANGLE margin: 1.4 scale: 1.1"}) {
    this->Check(
        "type: 'Margin' loss_param { ignore_label: -1 } margin_param { " +
            settings + " }",
        {8, 3}, {0, 2, -1, 1, 1, 0, 2, 2});
  }
}

TYPED_TEST(ObjectiveGradients, PairLoss) {
  for (const string settings :
       {"margin: 0.5", "type: CONTRASTIVE margin: 1.5"}) {
    this->Check(
        "type: 'PairLoss' loss_weight: 3.7 loss_param { ignore_label: -1 } "
        "pair_loss_param { " +
            settings + " }",
        {8, 4}, {0, 2, -1, 1, 1, 0, 5, 1});
  }
}

TYPED_TEST(ObjectiveGradients, LabelSmoothing) {
  const string layer =
      "type: 'SoftmaxWithLoss' loss_weight: 3.7 loss_param { ignore_label: -1 "
      "} "
      "softmax_param { label_smoothing: 0.3 }";
  this->Check(layer, {4, 3}, {0, 2, -1, 1});
  this->Check(layer, {2, 3, 2}, {0, 2, -1, 1});
}

}  // namespace
}  // namespace caffe
