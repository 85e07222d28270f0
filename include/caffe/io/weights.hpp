#ifndef CAFFE_IO_WEIGHTS_HPP_
#define CAFFE_IO_WEIGHTS_HPP_

#include <string>
#include <vector>

#include "caffe/net.hpp"

namespace caffe {

/// Reads a binary model. Forks give a layer's field numbers meanings of their
/// own, so a setting that does not parse as ours is left out.
void ReadCaffemodel(const std::string& name, NetParameter* model);

/// The names of the layers that have weights in a model of either format.
std::vector<std::string> StoredLayers(const std::string& name);
std::vector<std::string> StoredLayers(const NetParameter& model);

/// Refuses stored weights that have fewer or more values than their shape.
void CheckWhole(const std::string& layer, const BlobProto& blob);

/// Refuses a model that would leave all of the net's weights as they are.
template <typename Dtype>
void CheckSomeLayerMatches(const Net<Dtype>& net,
                           const std::vector<std::string>& stored);

/// Loads a model, and refuses it if these blobs would be computed from weights
/// that it does not hold.
void LoadTrained(Net<float>* net, const std::string& name,
                 const std::vector<std::string>& blobs);

}  // namespace caffe

#endif  // CAFFE_IO_WEIGHTS_HPP_
