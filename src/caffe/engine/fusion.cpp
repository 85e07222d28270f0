// Which layers the engine runs, and which of them it fuses into one op.

#include <algorithm>
#include <typeinfo>

#include "caffe/engine/graph.hpp"
#include "caffe/forks/permutation_layers.hpp"
#include "caffe/layers/activation_layer.hpp"
#include "caffe/layers/batch_norm_layer.hpp"
#include "caffe/layers/clip_layer.hpp"
#include "caffe/layers/concat_layer.hpp"
#include "caffe/layers/eltwise_layer.hpp"
#include "caffe/layers/layer_norm_layer.hpp"
#include "caffe/layers/prelu_layer.hpp"
#include "caffe/layers/scale_layer.hpp"
#include "caffe/layers/sigmoid_layer.hpp"
#include "caffe/layers/slice_layer.hpp"
#include "caffe/layers/split_layer.hpp"
#include "caffe/layers/swish_layer.hpp"

namespace caffe::engine {
namespace {

/// Takes a net's layers into a node, one after another.
class NodeBuilder {
 public:
  NodeBuilder(const Graph& graph, int first, int last)
      : graph(graph), net_(graph.net), limit_(last) {
    node.first = first;
    node.last = first - 1;
  }

  /// The next layer, if it is exactly this class, passes the test and can join.
  template <typename Kind, typename Test>
  Kind* Take(const Test& test) {
    const int i = node.last + 1;
    if (i > limit_) return nullptr;
    Layer<float>& layer = *net_.layers()[i];
    if (typeid(layer) != typeid(Kind) || !test(layer.layer_param()) ||
        HasLoss(i) || (!empty() && !Joins(i))) {
      return nullptr;
    }
    Add(i);
    return static_cast<Kind*>(&layer);
  }

  template <typename Kind>
  Kind* Take() {
    return Take<Kind>([](const LayerParameter&) { return true; });
  }

  bool empty() const { return node.last < node.first; }

  const Graph& graph;
  Node node;

 private:
  bool HasLoss(int i) const {
    for (size_t k = 0; k < net_.top_ids(i).size(); ++k) {
      if (net_.layers()[i]->loss(k)) return true;
    }
    return false;
  }

  /// Which of layer i's bottoms the node has written, or their number.
  size_t Link(int i) const {
    const std::vector<int>& bottoms = net_.bottom_ids(i);
    if (empty()) return bottoms.size();
    return std::find(bottoms.begin(), bottoms.end(), node.tops[0].blob) -
           bottoms.begin();
  }

  /// Whether the values between the node and layer i need never exist.
  bool Joins(int i) const {
    const size_t link = Link(i);
    // A node has one backward pass, which runs through all its layers or none.
    const bool trains = graph.trains(i);
    if (link == net_.bottom_ids(i).size() || trains != graph.trains(i - 1) ||
        trains != graph.wants(i, link)) {
      return false;
    }
    const int blob = node.tops[0].blob;
    if (!graph.watched(blob)) return true;
    // Layers in place leave their final output in the blob's data, and the
    // gradient of their first input in its diff. Fused, they must do the same.
    return net_.top_ids(i)[0] == blob &&
           (!trains || (node.in_place && node.bottoms[0].wanted));
  }

  void Add(int i) {
    const std::vector<int>& bottoms = net_.bottom_ids(i);
    const size_t link = Link(i);
    node.in_place = (empty() || node.in_place) && bottoms == net_.top_ids(i);
    for (size_t k = 0; k < bottoms.size(); ++k) {
      if (k != link) node.bottoms.push_back({bottoms[k], i, graph.wants(i, k)});
    }
    node.tops.clear();
    for (const int top : net_.top_ids(i)) node.tops.push_back({top, i});
    node.last = i;
  }

  const Net<float>& net_;
  const int limit_;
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

bool IsGate(const LayerParameter& layer) {
  return layer.bottom_size() == 2 && layer.scale_param().axis() == 0 &&
         !layer.scale_param().bias_term() && layer.top(0) != layer.bottom(0);
}

Layer<float>* TakeOtherActivation(NodeBuilder& builder) {
  if (auto* layer = builder.Take<ActivationLayer<float>>()) return layer;
  if (auto* layer = builder.Take<ClipLayer<float>>()) return layer;
  // Caffe's backward pass of these two reads the top, which a script may have
  // changed unless the net shares its memory. The engine's reads the bottom.
  const auto unseen = [&](const LayerParameter&) {
    return builder.graph.shares_memory ||
           !builder.graph.trains(builder.node.last + 1);
  };
  if (auto* layer = builder.Take<SigmoidLayer<float>>(unseen)) return layer;
  return builder.Take<SwishLayer<float>>(unseen);
}

/// With `folds`, the chain follows a convolution in inference.
Chain TakeChain(NodeBuilder& builder, bool folds) {
  Chain chain;
  chain.norm = builder.Take<BatchNormLayer<float>>(
      [&](auto& layer) { return !folds || !UsesBatchStatistics(layer); });
  chain.scale = builder.Take<ScaleLayer<float>>(IsByChannel);
  chain.sum = builder.Take<EltwiseLayer<float>>(IsPlainSum);
  chain.activation = builder.Take<ReLU>([&](auto& layer) {
    return builder.empty() || layer.relu_param().negative_slope() >= 0;
  });
  if (!chain.activation && !chain.sum)
    chain.activation = TakeOtherActivation(builder);
  if (!chain.activation && !chain.sum && !folds) {
    chain.prelu = builder.Take<PReLULayer<float>>([&](auto& layer) {
      return builder.empty() || !layer.prelu_param().channel_shared();
    });
  }
  if (chain.activation)
    chain.function = *ActivationOf(chain.activation->layer_param());
  return chain;
}

std::unique_ptr<Op> TakeOp(NodeBuilder& builder) {
  const Graph& graph = builder.graph;
  const int first = builder.node.first;
  const auto single = [](auto& layer) { return layer.top_size() == 1; };
  if (auto* layer = builder.Take<Convolution>(single)) {
    const bool folds = !graph.trains(first) && graph.device.packs_weights();
    return MakeConvolution(*layer, folds ? TakeChain(builder, true) : Chain(),
                           graph.device, graph.precision);
  }
  const Chain chain = TakeChain(builder, false);
  if (!builder.empty()) return MakeChain(chain);
  if (auto* layer = builder.Take<Pooling>([&](auto& layer) {
        return single(layer) &&
               layer.pooling_param().pool() != PoolingParameter::STOCHASTIC;
      })) {
    return MakePooling(*layer);
  }
  if (auto* layer = builder.Take<LayerNormLayer<float>>())
    return MakeLayerNorm(*layer);
  if (builder.Take<ScaleLayer<float>>(IsGate)) return MakeGate();
  const Blobs& bottoms = graph.net.bottom_vecs()[first];
  if (builder.Take<SplitLayer<float>>())
    return MakeSplit(*bottoms[0], graph.net.top_vecs()[first]);
  if (auto* layer = builder.Take<ShuffleChannelLayer<float>>()) {
    return MakeShuffleChannel(
        layer->layer_param().shuffle_channel_param().group());
  }
  // Vectors gain nothing here, and Caffe shares a lone blob's memory.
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
    return MakeConcatOrSlice(graph.net.layers()[first]->type());
  }
  return nullptr;
}

}  // namespace

Node Fuse(const Graph& graph, int first, int last) {
  NodeBuilder builder(graph, first, last);
  builder.node.op = TakeOp(builder);
  builder.node.last = std::max(builder.node.last, first);
  return std::move(builder.node);
}

}  // namespace caffe::engine
