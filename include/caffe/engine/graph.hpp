// A net as the engine sees it: who reads each blob, which blobs a script may
// look at, and which layers are fused.

#ifndef CAFFE_ENGINE_GRAPH_HPP_
#define CAFFE_ENGINE_GRAPH_HPP_

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "caffe/engine/op.hpp"
#include "caffe/net.hpp"

namespace caffe::engine {

/// The layers from `first` to `last`, and the op for them.
struct Node {
  struct Port {
    int blob, layer;
    bool wanted = true;  ///< For a bottom: its gradient.
  };

  int first = 0, last = 0;
  std::unique_ptr<Op> op;  ///< Null for a layer that Caffe's own code runs.
  std::vector<Port> bottoms, tops;
  bool in_place = false;  ///< All of its layers are.
};

class Graph {
 public:
  /// `kept` lists the blobs to watch if the net shares its memory. Without it,
  /// all are watched.
  Graph(const Net<float>& net, Device& device, Type precision,
        const std::optional<std::vector<int>>& kept);

  /// The longest node that starts at layer `first` and ends by `last`. A node
  /// lasts as long as the graph, and with it its op's packed weights.
  Node& NodeAt(int first, int last);
  bool planned(int layer) { return bool(NodeAt(layer, layer).op); }

  bool trains(int layer) const {
    return has_backward && net.layer_need_backward()[layer];
  }
  bool wants(int layer, int bottom) const {
    return trains(layer) && net.bottom_need_backward()[layer][bottom];
  }
  /// Whether the blob must hold what it would in Caffe after each pass.
  bool watched(int blob) const { return watched_[blob]; }

  // With its splits, a net has one writer and one reader of each value.
  /// Of a layer's top, or -1.
  int reader(Node::Port top) const;
  int writer(Node::Port bottom) const {
    return writers_.at({bottom.layer, bottom.blob});
  }
  Blob<float>& blob(int id) const { return *net.blobs()[id]; }

  const Net<float>& net;
  Device& device;
  const Type precision;
  const bool shares_memory, has_backward;

 private:
  std::vector<bool> watched_;
  std::map<std::pair<int, int>, int> readers_, writers_;  // By layer and blob.
  std::map<std::pair<int, int>, Node> nodes_;  // By first and last layer.
};

/// The rules of fusion: makes the node that NodeAt gives.
Node Fuse(const Graph& graph, int first, int last);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_GRAPH_HPP_
