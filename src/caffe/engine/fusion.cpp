#include "caffe/engine/fusion.hpp"

#include <algorithm>
#include <typeinfo>

#include "caffe/forks/permutation_layers.hpp"
#include "caffe/layers/batch_norm_layer.hpp"
#include "caffe/layers/concat_layer.hpp"
#include "caffe/layers/eltwise_layer.hpp"
#include "caffe/layers/prelu_layer.hpp"
#include "caffe/layers/scale_layer.hpp"
#include "caffe/layers/slice_layer.hpp"
#include "caffe/layers/split_layer.hpp"

namespace caffe::engine {
namespace {

/// Takes a net's layers into a stage, one after another.
class StageBuilder {
 public:
  StageBuilder(const Graph& graph, int first, int last)
      : graph_(graph), net_(graph.net), limit_(last) {
    stage.first = first;
    stage.last = first - 1;
  }

  /// The next layer, if it is exactly this class, passes the test and can join.
  template <typename Kind, typename Test>
  Kind* Take(const Test& test) {
    const int i = stage.last + 1;
    if (i > limit_) return nullptr;
    Layer<float>& layer = *net_.layers()[i];
    if (typeid(layer) != typeid(Kind) || !test(layer.layer_param()) ||
        HasLoss(i) || (i > stage.first && !Joins(i))) {
      return nullptr;
    }
    Add(i);
    return static_cast<Kind*>(&layer);
  }

  template <typename Kind>
  Kind* Take() {
    return Take<Kind>([](const LayerParameter&) { return true; });
  }

  bool empty() const { return stage.last < stage.first; }

  Stage stage;
  bool folds = false;  ///< Only layers with no backward pass may join.

 private:
  bool HasLoss(int i) const {
    for (size_t k = 0; k < net_.top_ids(i).size(); ++k) {
      if (net_.layers()[i]->loss(k)) return true;
    }
    return false;
  }

  /// Which of layer i's bottoms the stage has written, or their number.
  size_t Link(int i) const {
    const std::vector<int>& bottoms = net_.bottom_ids(i);
    if (empty()) return bottoms.size();
    return std::find(bottoms.begin(), bottoms.end(), stage.tops[0].blob) -
           bottoms.begin();
  }

  /// Whether the values between the stage and layer i need never exist.
  bool Joins(int i) const {
    const size_t link = Link(i);
    if (link == net_.bottom_ids(i).size() || (folds && graph_.trains(i)) ||
        (graph_.trains(i - 1) && !graph_.wants(i, link))) {
      return false;
    }
    const int blob = stage.tops[0].blob;
    if (!graph_.watched[blob]) return true;
    // A watched blob shows its last values, and the gradient of its first.
    return net_.top_ids(i)[0] == blob &&
           (!graph_.trains(i) || (stage.in_place && stage.bottoms[0].wanted ==
                                                        graph_.wants(i, link)));
  }

  void Add(int i) {
    const std::vector<int>& bottoms = net_.bottom_ids(i);
    const size_t link = Link(i);
    stage.in_place = (empty() || stage.in_place) && bottoms == net_.top_ids(i);
    for (size_t k = 0; k < bottoms.size(); ++k) {
      if (k != link) stage.bottoms.push_back({bottoms[k], graph_.wants(i, k)});
    }
    stage.tops.clear();
    for (const int top : net_.top_ids(i)) stage.tops.push_back({top});
    stage.last = i;
  }

  const Graph& graph_;
  const Net<float>& net_;
  int limit_;
};

bool IsPlainSum(const LayerParameter& layer) {
  const EltwiseParameter& param = layer.eltwise_param();
  return param.operation() == EltwiseParameter::SUM &&
         std::all_of(param.coeff().begin(), param.coeff().end(),
                     [](float coeff) { return coeff == 1; });
}

bool IsByChannel(const LayerParameter& layer) {
  return layer.bottom_size() == 1 && layer.scale_param().axis() == 1 &&
         layer.scale_param().num_axes() == 1;
}

Chain TakeChain(StageBuilder& builder) {
  Chain chain;
  chain.norm = builder.Take<BatchNormLayer<float>>(
      [&](auto& layer) { return !builder.folds || !Measures(layer); });
  chain.scale = builder.Take<ScaleLayer<float>>(IsByChannel);
  chain.sum = builder.Take<EltwiseLayer<float>>(IsPlainSum);
  chain.relu = builder.Take<ReLU>([&](auto& layer) {
    return builder.empty() || layer.relu_param().negative_slope() >= 0;
  });
  if (!builder.folds && !chain.sum && !chain.relu) {
    chain.prelu = builder.Take<PReLULayer<float>>([&](auto& layer) {
      return builder.empty() || !layer.prelu_param().channel_shared();
    });
  }
  return chain;
}

std::unique_ptr<Op> TakeOp(StageBuilder& builder, const Graph& graph,
                           Device& device) {
  const int first = builder.stage.first;
  const auto single = [](auto& layer) { return layer.top_size() == 1; };
  if (auto* layer = builder.Take<Convolution>(single)) {
    builder.folds = !graph.trains(first) && device.packs_weights();
    return MakeConvolution(*layer, builder.folds ? TakeChain(builder) : Chain(),
                           device, graph.precision);
  }
  const Chain chain = TakeChain(builder);
  if (!builder.empty()) return MakeChain(chain);
  if (auto* layer = builder.Take<Pooling>([&](auto& layer) {
        return single(layer) &&
               layer.pooling_param().pool() != PoolingParameter::STOCHASTIC;
      })) {
    return MakePooling(*layer);
  }
  if (builder.Take<SplitLayer<float>>()) {
    return MakeSplit(*graph.net.bottom_vecs()[first][0],
                     graph.net.top_vecs()[first]);
  }
  if (auto* layer = builder.Take<ShuffleChannelLayer<float>>()) {
    return MakeShuffle(layer->layer_param().shuffle_channel_param().group());
  }
  // Vectors gain nothing here, and Caffe shares a lone blob's memory.
  const Blobs& bottoms = graph.net.bottom_vecs()[first];
  if (bottoms.empty() || bottoms[0]->num_axes() < 3) return nullptr;
  if (builder.Take<ConcatLayer<float>>([](auto& layer) {
        const ConcatParameter& param = layer.concat_param();
        return layer.bottom_size() > 1 && param.axis() == 1 &&
               param.concat_dim() == 1;
      }) ||
      builder.Take<SliceLayer<float>>([](auto& layer) {
        const SliceParameter& param = layer.slice_param();
        return layer.top_size() > 1 && param.axis() == 1 &&
               param.slice_dim() == 1;
      })) {
    return MakeRegrouping();
  }
  return nullptr;
}

}  // namespace

Stage StageAt(const Graph& graph, Device& device, int first, int last) {
  StageBuilder builder(graph, first, last);
  builder.stage.op = TakeOp(builder, graph, device);
  builder.stage.last = std::max(builder.stage.last, first);
  return std::move(builder.stage);
}

}  // namespace caffe::engine
