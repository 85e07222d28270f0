#ifndef CAFFE_SOLVER_SNAPSHOT_CHECKS_HPP_
#define CAFFE_SOLVER_SNAPSHOT_CHECKS_HPP_

#include <hdf5.h>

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

/// What a solver state holds: the solver's own history, and then its layers'.
template <typename Dtype>
vector<shared_ptr<Blob<Dtype>>> WholeHistory(
    const Net<Dtype>& net, vector<shared_ptr<Blob<Dtype>>> history) {
  for (const auto& layer : net.layers()) {
    for (const auto& blob : layer->history()) history.push_back(blob);
  }
  return history;
}

void CheckSnapshotFolder(const string& prefix);
void CheckFitsBinaryProto(const string& what, size_t bytes);
void CheckHdf5Names(const vector<string>& layer_names);

/// Sets HDF5 if param names no format and binaryproto is too small.
template <typename Dtype>
void ChooseSnapshotFormat(const Net<Dtype>& net, SolverParameter* param);

/// Checks that the net and the solver's history can be saved as param asks.
template <typename Dtype>
void CheckSnapshotsFit(const SolverParameter& param, const string& solver_type,
                       const Net<Dtype>& net);

void CheckHistoryCount(const string& state_file, size_t found, size_t expected);

/// Checks that a stored history blob can be read into the solver's.
template <typename Dtype>
void CheckHistory(const string& state_file, const BlobProto& stored,
                  Blob<Dtype>& blob);
template <typename Dtype>
void CheckHistory(const string& state_file, hid_t group, int index,
                  Blob<Dtype>& blob);

/// Checks that the model names every layer whose weights the solver learns.
template <typename Dtype>
void CheckResumable(const string& state_file, const NetParameter& model,
                    const Net<Dtype>& net);
/// The layers of an HDF5 model, with their names and nothing else.
NetParameter Hdf5Layers(const string& model_file);

/// The model that a solver state names: beside it, or else at the saved path.
string FindModel(const string& state_file, const string& saved_path);

}  // namespace caffe

#endif  // CAFFE_SOLVER_SNAPSHOT_CHECKS_HPP_
