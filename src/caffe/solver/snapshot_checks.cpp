#include "caffe/solver/snapshot_checks.hpp"

#include <algorithm>
#include <filesystem>

#include "caffe/io/atomic_file.hpp"
#include "caffe/io/hdf5_file.hpp"
#include "caffe/util/hdf5.hpp"

namespace caffe {

void CheckSnapshotFolder(const string& prefix) {
  try {
    AtomicFile probe(prefix + "_iter_0.caffemodel");
  } catch (const Error& error) {
    Failure().stream() << "snapshot_prefix '" << prefix << "' cannot be used. "
                       << error.what();
  }
}

void CheckFitsBinaryProto(const string& what, size_t bytes) {
  REFUSE_IF(bytes >= INT_MAX)
      << what << " takes " << bytes << " bytes, and binaryproto stops at 2 GiB."
      << " Set `snapshot_format: HDF5` in the solver, or use net.save_hdf5().";
}

void CheckHdf5Names(const vector<string>& layer_names) {
  set<string> seen;
  for (const string& name : layer_names) {
    REFUSE_IF(name.empty() || name.find('/') != string::npos ||
              !seen.insert(name).second)
        << "HDF5 cannot hold a layer named '" << name << "'. Give each layer "
        << "a name of its own, without '/', or save as binaryproto.";
  }
}

/// The larger of the model and the solver state, as binaryproto.
template <typename Dtype>
static size_t LargestProtoBytes(const SolverParameter& param,
                                const string& solver_type,
                                const Net<Dtype>& net) {
  size_t framing = 4096 + 256 * net.params().size();
  for (const auto& layer : net.layers()) {
    framing += layer->layer_param().ByteSizeLong() + 16;
  }
  const size_t learnable = SnapshotBytes(net.learnable_params());
  const size_t model = framing + SnapshotBytes(net.params()) +
                       (param.snapshot_diff() ? learnable : 0);
  const int copies = solver_type == "Adam" || solver_type == "AdaDelta" ? 2 : 1;
  return std::max(model, copies * (framing + learnable) +
                             SnapshotBytes(WholeHistory(net, {})));
}

template <typename Dtype>
void ChooseSnapshotFormat(const Net<Dtype>& net, SolverParameter* param) {
  if (param->has_snapshot_format() ||
      LargestProtoBytes(*param, param->type(), net) < INT_MAX) {
    return;
  }
  LOG(INFO) << "Snapshots pass 2 GiB, so they are written as HDF5.";
  param->set_snapshot_format(SolverParameter::HDF5);
}

template <typename Dtype>
void CheckSnapshotsFit(const SolverParameter& param, const string& solver_type,
                       const Net<Dtype>& net) {
  if (param.snapshot_format() == SolverParameter::HDF5) {
    return CheckHdf5Names(net.layer_names());
  }
  CheckFitsBinaryProto("A snapshot",
                       LargestProtoBytes(param, solver_type, net));
}

void CheckHistoryCount(const string& state_file, size_t found,
                       size_t expected) {
  REFUSE_IF(found != expected)
      << state_file << " holds " << found << " history blobs, and this solver "
      << "has " << expected << ". It is cut off, or from another net, solver "
      << "type or fork of Caffe. Start from its caffemodel with -weights.";
}

[[noreturn]] static void RefuseHistory(const string& state_file,
                                       const string& shape) {
  throw Error(state_file + " has no history of shape " + shape +
              " where this solver has one, so it is from another net. Start "
              "from its caffemodel with -weights.");
}

template <typename Dtype>
void CheckHistory(const string& state_file, const BlobProto& stored,
                  Blob<Dtype>& blob) {
  const int values = stored.double_data_size() ? stored.double_data_size()
                                               : stored.data_size();
  if (!blob.ShapeEquals(stored) || values != blob.count() ||
      stored.diff_size() || stored.double_diff_size()) {
    RefuseHistory(state_file, blob.shape_string());
  }
}

template <typename Dtype>
void CheckHistory(const string& state_file, hid_t group, int index,
                  Blob<Dtype>& blob) {
  try {
    hdf5_load_nd_dataset_helper(group, std::to_string(index).c_str(), 0,
                                kMaxBlobAxes, &blob, false);
  } catch (const Error&) {
    RefuseHistory(state_file, blob.shape_string());
  }
}

template <typename Dtype>
void CheckResumable(const string& state_file, const NetParameter& model,
                    const Net<Dtype>& net) {
  set<string> stored;
  for (const LayerParameter& layer : model.layer()) stored.insert(layer.name());
  const set<Blob<Dtype>*> learned(net.learnable_params().begin(),
                                  net.learnable_params().end());
  for (const auto& layer : net.layers()) {
    const string& name = layer->layer_param().name();
    bool learns = !layer->history().empty();
    for (const auto& blob : layer->blobs()) learns |= learned.count(blob.get());
    REFUSE_IF(learns && !stored.count(name))
        << "The model of " << state_file << " has no layer '" << name
        << "', which would go on from random weights. Give the layer its old "
        << "name, or start from the caffemodel with -weights.";
  }
}

NetParameter Hdf5Layers(const string& model_file) {
  const Hdf5File file = Hdf5File::Open(model_file);
  const hid_t data = H5Gopen2(file.id(), "data", H5P_DEFAULT);
  REFUSE_IF(data < 0) << model_file << " is not a caffemodel.";
  NetParameter model;
  for (int i = hdf5_get_num_links(data); i--;) {
    model.add_layer()->set_name(hdf5_get_name_by_idx(data, i));
  }
  return model;
}

string FindModel(const string& state_file, const string& saved_path) {
  namespace fs = std::filesystem;
  // Beside it first: after a run is copied, the saved path is the old run's.
  const fs::path beside =
      fs::path(state_file).replace_filename(fs::path(saved_path).filename());
  return fs::exists(beside) ? beside.string() : saved_path;
}

#define INSTANTIATE_SNAPSHOT_CHECKS(T)                                   \
  template void ChooseSnapshotFormat(const Net<T>&, SolverParameter*);   \
  template void CheckSnapshotsFit(const SolverParameter&, const string&, \
                                  const Net<T>&);                        \
  template void CheckHistory(const string&, const BlobProto&, Blob<T>&); \
  template void CheckHistory(const string&, hid_t, int, Blob<T>&);       \
  template void CheckResumable(const string&, const NetParameter&,       \
                               const Net<T>&)
INSTANTIATE_SNAPSHOT_CHECKS(float);
INSTANTIATE_SNAPSHOT_CHECKS(double);

}  // namespace caffe
