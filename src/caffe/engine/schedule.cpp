#include "caffe/engine/schedule.hpp"

#include <algorithm>
#include <iomanip>
#include <set>

#include "caffe/layers/rows.hpp"

namespace caffe::engine {

void Schedule::AssignMemory(const std::vector<Value>& results,
                            bool consumes_saved) {
  // Going from the end, a tensor's first mention is its last use.
  std::set<Value> needed(results.begin(), results.end());
  std::vector<Instruction> kept;
  for (auto it = instructions.rbegin(); it != instructions.rend(); ++it) {
    std::vector<Value> used = it->inputs;
    bool useful = it->has_effects;
    for (const auto& output : it->outputs) {
      useful |= output.value->blob || needed.count(output.value);
      used.push_back(output.value);
    }
    if (!useful) continue;
    for (const Value& value : used) {
      if (!value->blob && needed.insert(value).second)
        it->frees.push_back(value);
    }
    kept.push_back(std::move(*it));
  }
  instructions.assign(kept.rbegin(), kept.rend());

  for (Instruction& instruction : instructions) {
    // The tape holds a saved tensor's memory after the schedule has let go.
    std::set<Value> dying;
    for (const Value& value : instruction.frees) {
      if (value->saved_for == Tensor::kNotSaved ||
          (consumes_saved && value->saved_for == instruction.layer)) {
        dying.insert(value);
      }
    }
    for (auto& [value, candidates, overwrites] : instruction.outputs) {
      if (value->blob) continue;
      for (const Value& old : candidates) {
        if (!overwrites && old && old->bytes() == value->bytes() &&
            dying.erase(old))
          overwrites = old;
      }
      if (!overwrites) growth_ += value->bytes();
    }
    peak_ = std::max(peak_, growth_);
    for (const Value& value : dying) growth_ -= value->bytes();
  }
}

void Schedule::Run(MemoryPool& pool) const {
  try {
    for (const Instruction& instruction : instructions) {
      const ErrorScope scope(*instruction.scope);
      for (const Value& value : instruction.inputs) {
        const Blob<float>* blob = value->blob;
        value->address =
            !blob ? value->memory.get()
                  : const_cast<float*>(value->diff ? rows::Diff(blob)
                                                   : rows::Data(blob));
      }
      for (const auto& [value, candidates, overwrites] : instruction.outputs) {
        if (Blob<float>* blob = value->blob) {
          value->address =
              value->diff ? rows::MutableDiff(blob) : rows::MutableData(blob);
        } else {
          value->memory =
              overwrites ? overwrites->memory : pool.Borrow(value->bytes());
          value->address = value->memory.get();
        }
      }
      instruction.run();
      for (const Value& value : instruction.frees) value->memory.reset();
    }
  } catch (...) {
    for (const Instruction& instruction : instructions) {
      for (const Value& value : instruction.inputs) value->memory.reset();
      for (const auto& output : instruction.outputs)
        output.value->memory.reset();
    }
    throw;
  }
}

void Schedule::Print(std::ostream& out,
                     std::map<Value, std::string>& names) const {
  const auto name = [&](const Value& value) {
    if (value->blob) return string(value->diff ? "diff" : "data");
    return names.emplace(value, "%" + std::to_string(names.size()))
        .first->second;
  };
  for (const Instruction& instruction : instructions) {
    if (instruction.name.empty()) continue;
    out << "  " << std::left << std::setw(20) << instruction.scope->name()
        << " " << instruction.name;
    for (const Value& value : instruction.inputs) out << " " << name(value);
    for (const auto& [value, candidates, overwrites] : instruction.outputs) {
      const Dims dims = value->dims;
      out << " -> " << name(value) << " [" << dims.images << "x"
          << dims.channels << "x" << dims.pixels
          << (value->format.channels_last ? " NHWC" : " NCHW")
          << (value->format.type == Type::kBfloat ? " bf16, " : ", ")
          << (overwrites ? "over " + name(overwrites)
                         : std::to_string(value->bytes()) + " bytes")
          << "]";
    }
    out << "\n";
  }
}

}  // namespace caffe::engine
