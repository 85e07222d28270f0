// Decides which layers the engines run, and which of them run as one.

#ifndef CAFFE_ENGINE_FUSION_HPP_
#define CAFFE_ENGINE_FUSION_HPP_

#include <memory>
#include <vector>

#include "caffe/engine/op.hpp"
#include "caffe/net.hpp"

namespace caffe::engine {

/// A net, and what is asked of it.
struct Graph {
  bool trains(int layer) const {
    return backward && net.layer_need_backward()[layer];
  }
  bool wants(int layer, int bottom) const {
    return trains(layer) && net.bottom_need_backward()[layer][bottom];
  }

  const Net<float>& net;
  Type precision = Type::kFloat;
  bool backward = true;
  std::vector<bool> watched;  ///< For each blob: someone may look at it.
};

/// The layers from `first` to `last`, and the operation for them.
struct Stage {
  struct Port {
    int blob;
    bool wanted = true;  ///< For a bottom: its gradient.
  };

  int first = 0, last = 0;
  std::unique_ptr<Op> op;  ///< Null where a layer is left to Caffe's code.
  std::vector<Port> bottoms, tops;
  bool in_place = false;

  // Of the last forward pass:
  bool planned = false;  ///< The operation ran.
  std::vector<Dims> bottom_dims, top_dims;
  bool filled = false;   ///< None of those is empty.
  size_t shaped_at = 0;  ///< What ShapeChanges said before they were taken.
};

/// The longest stage that starts at layer `first` and ends by `last`.
Stage StageAt(const Graph& graph, Device& device, int first, int last);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_FUSION_HPP_
