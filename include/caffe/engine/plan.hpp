// Runs a whole net on the engines.
//
// Net's own loops stay in charge, and offer each layer to the plan. Between two
// layers that the plan runs, values travel as tensors, in the device's layout
// and in pooled memory. They reach a blob, in Caffe's form, only where someone
// may look: at a watched blob, at a layer that the plan does not know, and
// where a pass stops. Every blob is watched until ShareMemory.

#ifndef CAFFE_ENGINE_PLAN_HPP_
#define CAFFE_ENGINE_PLAN_HPP_

#include <string>
#include <vector>

#include "caffe/net.hpp"
#include "caffe/solver.hpp"

namespace caffe::engine {

class Plan {
 public:
  virtual ~Plan() = default;

  /// For one layer of a pass from `start` to `end`. Returns false if the layer
  /// must run by itself, having put what it reads in its blobs.
  virtual bool Forward(int layer, int start, int end, bool debug_info) = 0;
  virtual bool Backward(int layer, int start, int end, bool debug_info) = 0;

  /// From now on, only these blobs are watched, beside the net's inputs and
  /// outputs. A net in the TEST phase also gives up its backward pass.
  virtual void ShareMemory(const std::vector<int>& watched) = 0;
};

/// Null for double precision, or under CAFFE_ENGINE=CAFFE. The net need not
/// have its layers yet.
shared_ptr<Plan> MakePlan(Net<float>& net, Precision precision);
inline shared_ptr<Plan> MakePlan(Net<double>&, Precision) { return {}; }

/// Plan::ShareMemory, by name, for a net that may have no plan.
void ShareMemory(Net<float>& net, const std::vector<std::string>& keep = {});

/// The same for all of a solver's nets.
void ShareMemory(Solver<float>& solver);
inline void ShareMemory(Solver<double>&) {}

/// Whether nets in the current mode follow `precision: BFLOAT16`.
bool HasBfloat16();

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_PLAN_HPP_
