// A list of kernel calls, with the lifetime of every tensor between them.
//
//     schedule.instructions.push_back(...);  // By an Emitter.
//     schedule.AssignMemory(results, ...);
//     schedule.peak();                       // Known before anything runs.
//     schedule.Run(pool);

#ifndef CAFFE_ENGINE_SCHEDULE_HPP_
#define CAFFE_ENGINE_SCHEDULE_HPP_

#include <functional>
#include <map>
#include <ostream>
#include <string>
#include <vector>

#include "caffe/engine/tensor.hpp"

namespace caffe::engine {

struct Instruction {
  struct Output {
    Value value;
    /// Inputs that the kernel can overwrite with it, the best first.
    std::vector<Value> may_overwrite;
    Value overwrites;  ///< The one that AssignMemory chose, if any.
  };

  std::string name;
  std::vector<Value> inputs;
  std::vector<Output> outputs;
  std::function<void()> run;
  /// It does more than write its outputs, so it runs even if none is needed.
  bool has_effects = false;

  int layer = 0;  ///< The first of the layers that it computes.
  const LayerParameter* scope = nullptr;  ///< For errors.
  std::vector<Value> frees;  ///< The tensors that nothing later reads.
};

class Schedule {
 public:
  /// Drops the instructions whose outputs nobody needs, and decides where each
  /// tensor is freed or overwritten. `results` outlive the schedule. With
  /// `consumes_saved`, so do saved tensors only until their backward pass.
  void AssignMemory(const std::vector<Value>& results, bool consumes_saved);

  /// The bytes of pooled tensors at their most, and at the end, above the
  /// start.
  int64_t peak() const { return peak_; }
  int64_t growth() const { return growth_; }

  void Run(MemoryPool& pool) const;

  /// `names` numbers the tensors, across schedules.
  void Print(std::ostream& out, std::map<Value, std::string>& names) const;

  std::vector<Instruction> instructions;

 private:
  int64_t peak_ = 0, growth_ = 0;
};

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_SCHEDULE_HPP_
