#ifndef CAFFE_UTIL_SNAPSHOT_CHECKS_HPP_
#define CAFFE_UTIL_SNAPSHOT_CHECKS_HPP_

#include <string>
#include <vector>

#include "caffe/net.hpp"

// What must hold for a snapshot to be written, or read back.
namespace caffe {

template <typename BlobPointer>
size_t SnapshotBytes(const vector<BlobPointer>& blobs) {
  size_t bytes = 0;
  for (const auto& blob : blobs) {
    bytes += blob->count() * sizeof(*blob->cpu_data());
  }
  return bytes;
}

void CheckSnapshotFolder(const string& prefix);
void CheckFitsBinaryProto(const string& what, size_t bytes);
void CheckHdf5Names(const vector<string>& layer_names);

/// Checks that the net and the solver's history can be saved as param asks.
template <typename Dtype>
void CheckSnapshotsFit(const SolverParameter& param, const string& solver_type,
                       const Net<Dtype>& net);

void CheckHistoryCount(const string& state_file, size_t found, size_t expected);

/// The model that a solver state names: beside it, or else at the saved path.
string FindModel(const string& state_file, const string& saved_path);

}  // namespace caffe

#endif  // CAFFE_UTIL_SNAPSHOT_CHECKS_HPP_
