#include "caffe/util/snapshot_checks.hpp"

#include <filesystem>

#include "caffe/util/atomic_file.hpp"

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

template <typename Dtype>
void CheckSnapshotsFit(const SolverParameter& param, const string& solver_type,
                       const Net<Dtype>& net) {
  if (param.snapshot_format() == SolverParameter::HDF5) {
    return CheckHdf5Names(net.layer_names());
  }
  size_t framing = 4096 + 256 * net.params().size();
  for (const auto& layer : net.layers()) {
    framing += layer->layer_param().ByteSizeLong() + 16;
  }
  const size_t learnable = SnapshotBytes(net.learnable_params());
  CheckFitsBinaryProto("A snapshot of the model",
                       framing + SnapshotBytes(net.params()) +
                           (param.snapshot_diff() ? learnable : 0));
  const int copies = solver_type == "Adam" || solver_type == "AdaDelta" ? 2 : 1;
  CheckFitsBinaryProto("The solver's state", copies * (framing + learnable));
}

template void CheckSnapshotsFit(const SolverParameter&, const string&,
                                const Net<float>&);
template void CheckSnapshotsFit(const SolverParameter&, const string&,
                                const Net<double>&);

void CheckHistoryCount(const string& state_file, size_t found,
                       size_t expected) {
  REFUSE_IF(found != expected)
      << state_file << " holds " << found << " history blobs, and this solver "
      << "has " << expected << ". It is cut off, or from another net, solver "
      << "type or fork of Caffe. Start from its caffemodel with -weights.";
}

string FindModel(const string& state_file, const string& saved_path) {
  namespace fs = std::filesystem;
  // Beside it first: after a run is copied, the saved path is the old run's.
  const fs::path beside =
      fs::path(state_file).replace_filename(fs::path(saved_path).filename());
  return fs::exists(beside) ? beside.string() : saved_path;
}

}  // namespace caffe
