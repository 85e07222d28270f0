#include "caffe/io/weights.hpp"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>

#include <boost/algorithm/string/join.hpp>
#include <fstream>
#include <iomanip>
#include <memory>
#include <set>

#include "caffe/io/hdf5_file.hpp"
#include "caffe/io/input_checks.hpp"
#include "caffe/util/hdf5.hpp"
#include "caffe/util/upgrade_proto.hpp"

namespace caffe {
namespace {

namespace pb = google::protobuf;

/// The low three bits of a field's tag, as protobuf's encoding guide lists
/// them.
enum WireType { kVarint = 0, kFixed64 = 1, kWithLength = 2, kFixed32 = 5 };

/// Copies the value that follows a tag. No Caffe has the deprecated groups.
bool CopyValue(pb::io::CodedInputStream* input, uint32_t tag,
               pb::io::CodedOutputStream* output) {
  const int type = tag & 7;
  uint64_t size = type == kFixed64 ? 8 : type == kFixed32 ? 4 : 0;
  if (type == kVarint || type == kWithLength) {
    if (!input->ReadVarint64(&size)) return false;
    output->WriteVarint64(size);
    if (type == kVarint) return true;
  } else if (!size) {
    return false;
  }
  string value;
  if (size > INT_MAX || !input->ReadString(&value, size)) return false;
  output->WriteString(value);
  return true;
}

/// Adds one field to the message, unless it means something else there.
bool MergeIfOurs(pb::io::CodedInputStream* input, uint32_t tag,
                 pb::Message* message) {
  string bytes;
  {
    pb::io::StringOutputStream sink(&bytes);
    pb::io::CodedOutputStream output(&sink);
    output.WriteTag(tag);
    if (tag >> 3 == 0 || !CopyValue(input, tag, &output)) return false;
  }
  const std::unique_ptr<pb::Message> field(message->New());
  if (field->ParsePartialFromString(bytes) && field->IsInitialized()) {
    message->MergeFrom(*field);
  }
  return true;
}

/// Reads a net or a layer of any of Caffe's three generations, field by field.
bool ReadFields(pb::io::CodedInputStream* input, pb::Message* message) {
  while (const uint32_t tag = input->ReadTag()) {
    const pb::FieldDescriptor* field =
        message->GetDescriptor()->FindFieldByNumber(tag >> 3);
    const bool nested = field && (tag & 7) == kWithLength;
    const bool is_blob = nested && field->name() == "blobs";
    const bool is_layer =
        nested && (field->name() == "layer" || field->name() == "layers");
    if (!is_blob && !is_layer) {
      if (!MergeIfOurs(input, tag, message)) return false;
      continue;
    }
    const pb::Reflection* fields = message->GetReflection();
    pb::Message* part = field->is_repeated()
                            ? fields->AddMessage(message, field)
                            : fields->MutableMessage(message, field);
    int length;
    if (!input->ReadVarintSizeAsInt(&length)) return false;
    const auto limit = input->PushLimit(length);
    if (!(is_blob ? part->MergeFromCodedStream(input)
                  : ReadFields(input, part)) ||
        input->BytesUntilLimit() != 0) {
      return false;
    }
    input->PopLimit(limit);
  }
  return input->ConsumedEntireMessage();
}

string SomeNames(vector<string> names) {
  constexpr size_t kShown = 4;
  if (names.size() > kShown) {
    names.resize(kShown);
    names.push_back("...");
  }
  return names.empty() ? "none" : boost::join(names, ", ");
}

}  // namespace

void ReadCaffemodel(const string& name, NetParameter* model) {
  CheckReadable(name);
  std::ifstream file(name, std::ios::binary);
  pb::io::IstreamInputStream bytes(&file, 1 << 16);
  pb::io::CodedInputStream input(&bytes);
  model->Clear();
  REFUSE_IF(!ReadFields(&input, model) ||
            model->layer_size() + model->layers_size() == 0)
      << name << " is cut off or is not a caffemodel. Copy it again, or use an "
      << "earlier snapshot.";
}

vector<string> StoredLayers(const NetParameter& model) {
  vector<string> names;
  for (const LayerParameter& layer : model.layer()) {
    if (layer.blobs_size()) names.push_back(layer.name());
  }
  return names;
}

vector<string> StoredLayers(const string& name) {
  if (!IsHdf5(name)) {
    NetParameter model;
    ReadNetParamsFromBinaryFileOrDie(name, &model);
    return StoredLayers(model);
  }
  const Hdf5File file = Hdf5File::Open(name);
  const hid_t layers = H5Gopen2(file.id(), "data", H5P_DEFAULT);
  REFUSE_IF(layers < 0) << name << " is an HDF5 file, but not a caffemodel.";
  vector<string> names;
  for (int i = 0, count = hdf5_get_num_links(layers); i < count; ++i) {
    const string layer = hdf5_get_name_by_idx(layers, i);
    if (hdf5_get_num_links(H5Gopen2(layers, layer.c_str(), H5P_DEFAULT))) {
      names.push_back(layer);
    }
  }
  return names;
}

void CheckWhole(const string& layer, const BlobProto& blob) {
  double count = 1;
  for (const int64_t size : blob.shape().dim()) count *= size;
  if (blob.has_num()) {
    count = 1. * blob.num() * blob.channels() * blob.height() * blob.width();
  }
  const int held = std::max(blob.data_size(), blob.double_data_size());
  REFUSE_IF(held != count) << "The model has " << held << " of the "
                           << std::setprecision(10) << count
                           << " weights of layer '" << layer
                           << "'. If a fork stored them in a form "
                           << "of its own, save them there as plain floats.";
}

template <typename Dtype>
void CheckSomeLayerMatches(const Net<Dtype>& net,
                           const vector<string>& stored) {
  // A solver offers its test nets every model that it gave its train net.
  if (net.step().solver && net.phase() == TEST) return;
  vector<string> wanted;
  for (const auto& layer : net.layers()) {
    const string& name = layer->layer_param().name();
    if (std::count(stored.begin(), stored.end(), name)) return;
    // Some forks store nothing for a layer with a state.
    if (layer->blobs().empty() || (layer->state() && stored.empty())) continue;
    wanted.push_back(name);
  }
  REFUSE_IF(!wanted.empty())
      << "The weights match no layer of the net. The model has weights for: "
      << SomeNames(stored) << ". The net needs them for: " << SomeNames(wanted)
      << ". Layers are matched by name.";
}

template void CheckSomeLayerMatches(const Net<float>&, const vector<string>&);
template void CheckSomeLayerMatches(const Net<double>&, const vector<string>&);

void LoadTrained(Net<float>* net, const string& name,
                 const vector<string>& blobs) {
  net->CopyTrainedLayersFrom(name);
  std::set<const SyncedMemory*> loaded;  // Layers may share their weights.
  for (const string& layer : StoredLayers(name)) {
    if (!net->has_layer(layer)) continue;
    for (const auto& blob : net->layer_by_name(layer)->blobs()) {
      loaded.insert(blob->data().get());
    }
  }
  std::set<string> needed(blobs.begin(), blobs.end());
  vector<string> untrained;
  for (int i = net->layers().size() - 1; i >= 0; --i) {
    Layer<float>& layer = *net->layers()[i];
    const LayerParameter& param = layer.layer_param();
    if (std::none_of(param.top().begin(), param.top().end(),
                     [&](const string& top) { return needed.count(top); })) {
      continue;
    }
    needed.insert(param.bottom().begin(), param.bottom().end());
    const bool fixed = param.param_size() && param.param(0).lr_mult() == 0;
    if (!layer.blobs().empty() && !layer.state() && !fixed &&
        !loaded.count(layer.blobs()[0]->data().get())) {
      untrained.insert(untrained.begin(), param.name());
    }
  }
  REFUSE_IF(!untrained.empty())
      << name << " has no weights for: " << SomeNames(untrained)
      << ". Layers are matched by name. If a layer's filler gives its final "
      << "weights, write param { lr_mult: 0 } in it.";
}

}  // namespace caffe
