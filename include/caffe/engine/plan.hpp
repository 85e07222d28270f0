// Runs a net on the engine. Net's own loops stay in charge, and offer each
// layer to the plan. At the first layer of a segment (compiler.hpp) the plan
// runs all of it, and compiles it first unless the last pass's segment still
// fits.

#ifndef CAFFE_ENGINE_PLAN_HPP_
#define CAFFE_ENGINE_PLAN_HPP_

#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "caffe/engine/settings.hpp"
#include "caffe/net.hpp"
#include "caffe/solver.hpp"

namespace caffe::engine {

struct Segment;
struct Span;

class Plan {
 public:
  /// The net need not have its layers yet.
  Plan(Net<float>& net, Precision precision);
  ~Plan();

  /// For one layer of a pass from `start` to `end`. Returns false if Caffe's
  /// code must run the layer, having put what it reads in its blobs.
  bool Run(bool backward, int layer, int start, int end, bool debug_info);

  /// From now on only these blobs, the inputs and the outputs can be read. A
  /// net in the TEST phase also gives up its backward pass.
  void ShareMemory(const std::vector<int>& kept);

  /// Lists a whole pass's instructions and its memory, and runs nothing.
  void Print(std::ostream& out);

 private:
  struct State;
  void StartPass(bool backward, int start, int end);
  void RunSegment(const Span& span);

  Net<float>& net_;
  const Precision precision_;
  const Engine engine_ = ChosenEngine();
  std::optional<std::vector<int>> kept_;
  std::unique_ptr<State> state_;  // For one mode and one set of kept blobs.
};

/// Null for double precision, or under CAFFE_ENGINE=CAFFE.
shared_ptr<Plan> MakePlan(Net<float>& net, Precision precision);
inline shared_ptr<Plan> MakePlan(Net<double>&, Precision) { return {}; }

/// Plan::ShareMemory, by name, for a net that may have no plan.
void ShareMemory(Net<float>& net, const std::vector<std::string>& keep = {});

/// The same for all of a solver's nets.
void ShareMemory(Solver<float>& solver);
inline void ShareMemory(Solver<double>&) {}

/// Plan::Print, or a refusal for a net that has no plan.
void PrintPlan(Net<float>& net, std::ostream& out);

/// Whether nets in the current mode follow `precision: BFLOAT16`.
bool HasBfloat16();

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_PLAN_HPP_
