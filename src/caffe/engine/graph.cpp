#include "caffe/engine/graph.hpp"

namespace caffe::engine {

Graph::Graph(const Net<float>& net, Device& device, Type precision,
             const std::optional<std::vector<int>>& kept)
    : net(net),
      device(device),
      precision(precision),
      shares_memory(kept),
      has_backward(!kept || net.phase() == TRAIN),
      watched_(net.blobs().size(), !kept) {
  const auto watch = [&](const std::vector<int>& ids) {
    for (const int id : ids) watched_[id] = true;
  };
  if (kept) watch(*kept);
  watch(net.input_blob_indices());
  watch(net.output_blob_indices());
  std::vector<int> writer(net.blobs().size());
  for (int i = 0; i < net.layers().size(); ++i) {
    for (const int id : net.bottom_ids(i)) {
      writers_[{i, id}] = writer[id];
      readers_[{writer[id], id}] = i;
    }
    for (const int id : net.top_ids(i)) writer[id] = i;
    if (net.layers()[i]->layer_param().type() == "Python") {
      watch(net.bottom_ids(i));
      watch(net.top_ids(i));
    }
  }
}

Node& Graph::NodeAt(int first, int last) {
  if (const auto known = nodes_.find({first, last}); known != nodes_.end())
    return known->second;
  Node node = Fuse(*this, first, last);
  return nodes_.try_emplace({node.first, node.last}, std::move(node))
      .first->second;
}

int Graph::reader(Node::Port top) const {
  const auto found = readers_.find({top.layer, top.blob});
  return found == readers_.end() ? -1 : found->second;
}

}  // namespace caffe::engine
