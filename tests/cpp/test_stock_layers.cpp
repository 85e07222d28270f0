// Each of Caffe's layers, led through seeded changes of shape, must give what a
// new layer gives for that shape, or refuse. `make test-sanitized` also sees
// every access outside an array.

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <boost/algorithm/string.hpp>
#include <random>

#include "caffe/caffe.hpp"

namespace caffe {
namespace {

struct StockCase {
  string type;
  // A word for each bottom and a letter for each axis; a digit is a fixed size.
  // After '#' the values are 0 or 1, as labels and indices are.
  string bottoms;
  string settings = "";
  int tops = 1;
};

void PrintTo(const StockCase& layer, std::ostream* out) {
  *out << layer.type << " " << layer.settings;
}

const string kFill = "weight_filler { type: 'gaussian' } ";
const string kConv = "convolution_param { num_output: 2 " + kFill;
const string kRecurrent = "recurrent_param { num_output: 3 " + kFill + "}";

const StockCase kStockCases[] = {
    {"AbsVal", "nchw"},
    {"Accuracy", "nc #n", "", 2},
    {"Accuracy", "nchw #nhw", "accuracy_param { top_k: 2 }"},
    {"ArgMax", "nch", "argmax_param { top_k: 3 out_max_val: true }"},
    {"ArgMax", "nch", "argmax_param { top_k: 3 axis: 2 }"},
    {"BatchNorm", "nchw"},
    {"BatchNorm", "nc", "batch_norm_param { use_global_stats: true }"},
    {"BatchReindex", "nc #h"},
    {"Bias", "nchw", "bias_param { filler { type: 'gaussian' } }"},
    {"Bias", "nchw ch"},
    {"BNLL", "nchw"},
    {"Clip", "nchw", "clip_param { min: 0.3 max: 0.6 }"},
    {"Concat", "nch nwh"},
    {"Concat", "nch"},
    {"ContrastiveLoss", "nc nc #n"},
    {"Convolution", "nchw", kConv + "kernel_size: 3 pad: 1 }"},
    {"Convolution", "nchw", kConv + "kernel_size: 3 stride: 2 dilation: 2 }"},
    {"Convolution", "nchw", kConv + "kernel_size: 1 }"},
    {"Convolution", "n4hw", kConv + "kernel_size: 2 stride: 3 group: 2 }"},
    {"Convolution", "nch", kConv + "kernel_size: 2 }"},
    {"Crop", "nc8w nchw", "crop_param { offset: [1, 0] }"},
    {"Deconvolution", "nchw", kConv + "kernel_size: 2 stride: 3 pad: 1 }"},
    {"Dropout", "nchw"},
    {"Eltwise", "nchw nchw", "eltwise_param { coeff: [1, -2] }"},
    {"Eltwise", "nc nc nc", "eltwise_param { operation: MAX }"},
    {"Eltwise", "nc nc", "eltwise_param { operation: PROD }"},
    {"ELU", "nchw"},
    {"Embed", "#nc", "embed_param { num_output: 3 input_dim: 2 " + kFill + "}"},
    {"EuclideanLoss", "nch nch"},
    {"Exp", "nchw"},
    {"Filter", "nc #n"},
    {"Flatten", "nchw"},
    {"HingeLoss", "nc #n"},
    {"Im2col", "nchw", "convolution_param { kernel_size: 3 stride: 2 }"},
    {"InfogainLoss", "nch #nh cc"},
    {"InnerProduct", "nch",
     "inner_product_param { num_output: 3 " + kFill + "}"},
    {"Log", "nchw", "log_param { shift: 1 }"},
    {"LRN", "nchw"},
    {"LRN", "nchw", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 }"},
    {"LSTM", "2nc #2n", kRecurrent},
    {"LSTM", "2nc #2n nh", kRecurrent},
    {"LSTMUnit", "1n2 1n8 #1n", "", 2},
    {"MultinomialLogisticLoss", "nc #n"},
    {"MVN", "nchw"},
    {"MVN", "nchw", "mvn_param { across_channels: true }"},
    {"Pooling", "nchw", "pooling_param { kernel_size: 1 stride: 4 }"},
    {"Pooling", "nchw", "pooling_param { kernel_size: 2 stride: 3 }", 2},
    {"Pooling", "nchw", "pooling_param { kernel_size: 1 stride: 3 pool: AVE }"},
    {"Pooling", "nchw", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }"},
    {"Pooling", "nchw", "pooling_param { kernel_size: 4 round_mode: FLOOR }"},
    {"Pooling", "nchw", "pooling_param { global_pooling: true pool: AVE }"},
    {"Power", "nchw", "power_param { power: 3 scale: 2 }"},
    {"PReLU", "nchw"},
    {"PReLU", "nchw", "prelu_param { channel_shared: true }"},
    {"Reduction", "nchw", "reduction_param { axis: 2 operation: MEAN }"},
    {"Reduction", "nchw", "reduction_param { operation: SUMSQ }"},
    {"ReLU", "nchw"},
    {"Reshape", "nchw", "reshape_param { shape { dim: [0, -1, 2] } }"},
    {"RNN", "2nc #2n", kRecurrent},
    {"Scale", "nchw", "scale_param { bias_term: true }"},
    {"Scale", "nchw nc", "scale_param { axis: 0 }"},
    {"Sigmoid", "nchw"},
    {"SigmoidCrossEntropyLoss", "nch #nch"},
    {"Silence", "nchw", "", 0},
    {"Slice", "nch", "slice_param { slice_point: 2 }", 2},
    {"Slice", "nch", "slice_param { axis: 0 }", 2},
    {"Softmax", "nchw"},
    {"Softmax", "nc"},
    {"SoftmaxWithLoss", "nch #nh"},
    {"Split", "nchw", "", 2},
    {"SPP", "nchw", "spp_param { pyramid_height: 3 }"},
    {"SPP", "nchw", "spp_param { pyramid_height: 1 pool: AVE }"},
    {"Swish", "nchw"},
    {"TanH", "nchw"},
    {"Threshold", "nchw", "threshold_param { threshold: 0.5 }"},
    {"Tile", "nchw", "tile_param { axis: 2 tiles: 3 }"},
};

using Shapes = vector<vector<int>>;

template <typename Dtype>
class StockRig {
 public:
  explicit StockRig(const StockCase& layer) : layer_(layer) {
    boost::split(words_, layer.bottoms, boost::is_space());
  }

  Shapes ShapesFor(const std::map<char, int>& sizes) const {
    Shapes shapes(words_.size());
    for (size_t i = 0; i < words_.size(); ++i) {
      for (const char axis : words_[i]) {
        if (axis == '#') continue;
        shapes[i].push_back(std::isdigit(axis) ? axis - '0' : sizes.at(axis));
      }
    }
    return shapes;
  }

  std::unique_ptr<Net<Dtype>> Build(const Shapes& shapes) const {
    NetParameter net;
    net.set_force_backward(true);
    net.mutable_state()->set_phase(TRAIN);
    LayerParameter* input = net.add_layer();
    input->set_type("Input");
    LayerParameter* layer = net.add_layer();
    CHECK(
        google::protobuf::TextFormat::ParseFromString(layer_.settings, layer));
    layer->set_name("tested");
    layer->set_type(layer_.type);
    for (size_t i = 0; i < shapes.size(); ++i) {
      input->add_top("bottom" + std::to_string(i));
      layer->add_bottom(input->top(i));
      input->mutable_input_param()->add_shape()->mutable_dim()->Add(
          shapes[i].begin(), shapes[i].end());
    }
    for (int i = 0; i < layer_.tops; ++i) layer->add_top(std::to_string(i));
    return std::make_unique<Net<Dtype>>(net);
  }

  /// The tops and all gradients of one pass at these shapes.
  vector<double> Pass(Net<Dtype>* net, const Shapes& shapes) const {
    std::mt19937 random(1);
    const auto fill = [&](const Blob<Dtype>* blob, Dtype* values, bool whole) {
      for (int i = 0; i < blob->count(); ++i) {
        values[i] = whole ? random() % 2 : (random() % 999 + 1) / Dtype(1000);
      }
    };
    vector<bool> wanted;
    for (size_t i = 0; i < shapes.size(); ++i) {
      Blob<Dtype>* blob = net->input_blobs()[i];
      blob->Reshape(shapes[i]);
      const bool whole = words_[i][0] == '#';
      fill(blob, blob->mutable_cpu_data(), whole);
      if (whole && layer_.settings == kRecurrent) {
        // No sequence goes on from the last pass.
        std::fill_n(blob->mutable_cpu_data(), blob->count() / 2, 0);
      }
      wanted.push_back(!whole && words_[i] != "cc");
    }
    vector<double> found;
    const auto keep = [&](const Blob<Dtype>* blob, bool diff) {
      const Dtype* values = diff ? blob->cpu_diff() : blob->cpu_data();
      found.insert(found.end(), values, values + blob->count());
    };
    Layer<Dtype>& layer = *net->layers()[1];
    const auto &bottoms = net->bottom_vecs()[1], &tops = net->top_vecs()[1];
    net->Forward();
    for (Blob<Dtype>* top : tops) {
      found.push_back(top->count());
      keep(top, false);
      fill(top, top->mutable_cpu_diff(), false);
    }
    if (std::set<string>{"Accuracy", "ArgMax", "Threshold"}.count(
            layer_.type)) {
      return found;
    }
    net->ClearParamDiffs();
    // The net would ask for the labels' gradients too. Only it runs the plan.
    if (std::count(wanted.begin(), wanted.end(), false)) {
      layer.Backward(tops, wanted, bottoms);
    } else {
      net->Backward();
    }
    for (size_t i = 0; i < bottoms.size(); ++i) {
      if (wanted[i]) keep(bottoms[i], true);
    }
    for (const auto& blob : layer.blobs()) keep(blob.get(), true);
    // Its mask differs from pass to pass.
    if (layer_.type == "Dropout") found.assign(1, found.size());
    return found;
  }

 private:
  StockCase layer_;
  vector<string> words_;
};

template <typename Dtype>
void ChangeShapes(const StockCase& layer) {
  const StockRig<Dtype> rig(layer);
  std::map<char, int> sizes = {{'n', 2}, {'c', 4}, {'h', 7}, {'w', 8}};
  const auto first = sizes;
  Caffe::set_random_seed(1);
  const auto net = rig.Build(rig.ShapesFor(sizes));
  std::mt19937 random(2);
  int computed = 0;
  for (int round = 0; round < 60; ++round) {
    sizes = first;
    for (auto& [axis, size] : sizes) {
      // Most layers with weights are right to refuse other channels.
      if (round && random() % (axis == 'n' ? 1 : 3) == 0) {
        size = std::array{0, 1, 1, 2, 3, 4, 6, 9, 10, 18}[random() % 10];
      }
    }
    Shapes shapes = rig.ShapesFor(sizes);
    vector<int>& odd = shapes[random() % shapes.size()];
    if (round % 6 == 4) odd[random() % odd.size()] += 17;
    if (round % 12 == 5) odd.resize(random() % 6, 2);
    SCOPED_TRACE(testing::PrintToString(shapes));

    vector<double> found;
    try {
      found = rig.Pass(net.get(), shapes);
    } catch (const Error& error) {
      EXPECT_TRUE(round) << error.what();
      // A check that fails says more than its condition and line.
      EXPECT_EQ(string(error.what()).find("  ["), string::npos) << error.what();
      continue;
    }
    ++computed;
    std::unique_ptr<Net<Dtype>> fresh;
    try {
      fresh = rig.Build(shapes);
      fresh->ShareTrainedLayersWith(net.get());
    } catch (const Error&) {
      continue;  // The same weights in another shape, as in InnerProduct.
    }
    const vector<double> expected = rig.Pass(fresh.get(), shapes);
    ASSERT_EQ(found.size(), expected.size());
    for (size_t i = 0; i < found.size(); ++i) {
      ASSERT_NEAR(found[i], expected[i], 1e-4 * (1 + std::abs(expected[i])));
      ASSERT_LT(std::abs(found[i]), 1e30);
    }
  }
  EXPECT_GE(computed, 5);
}

class StockLayer : public testing::TestWithParam<StockCase> {
  void SetUp() override { Caffe::set_mode(Caffe::CPU); }
};

// Floats get our engines, and doubles Caffe's own code.
TEST_P(StockLayer, FollowsShapesInFloat) { ChangeShapes<float>(GetParam()); }
TEST_P(StockLayer, FollowsShapesInDouble) { ChangeShapes<double>(GetParam()); }

INSTANTIATE_TEST_SUITE_P(, StockLayer, testing::ValuesIn(kStockCases),
                         [](const auto& info) {
                           return info.param.type + std::to_string(info.index);
                         });

}  // namespace
}  // namespace caffe
