// What the engines share in calling oneDNN, versions 2 and 3.

#ifndef CAFFE_ENGINE_CPU_ONEDNN_HPP_
#define CAFFE_ENGINE_CPU_ONEDNN_HPP_

#include <dnnl.hpp>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "caffe/engine/values.hpp"

namespace caffe::engine {

using dnnl::memory;
using Tag = memory::format_tag;

const dnnl::engine& Cpu();

inline bool CpuHas(dnnl::cpu_isa instructions) {
  const int bits = static_cast<int>(instructions);
  return (static_cast<int>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

inline memory::data_type DataType(Type type) {
  return type == Type::kFloat ? memory::data_type::f32
                              : memory::data_type::bf16;
}

/// A primitive that borrows its scratchpad from the thread that runs it.
class Primitive {
 public:
  Primitive() = default;
  /// `arguments` are oneDNN's names for the arrays that each call will give.
  Primitive(const dnnl::primitive_desc_base& desc, std::vector<int> arguments);
  void operator()(std::initializer_list<const void*> arrays) const;

 private:
  dnnl::primitive primitive_;
  std::vector<int> order_;
  std::unordered_map<int, memory> arguments_;
  size_t scratchpad_ = 0;
};

/// With `add`, a primitive adds to its output. A ReLU of this slope follows.
dnnl::primitive_attr Attributes(bool add = false, float slope = 1);

/// Describes a primitive. `hint` holds the forward pass, for a backward one.
template <typename Kind, typename... Hint, typename... Arguments>
typename Kind::primitive_desc Describe(const dnnl::primitive_attr& attributes,
                                       const std::tuple<Hint...>& hint,
                                       const Arguments&... arguments) {
#if DNNL_VERSION_MAJOR >= 3
  return {Cpu(), arguments..., std::get<Hint>(hint)..., attributes};
#else
  return {typename Kind::desc(arguments...), attributes, Cpu(),
          std::get<Hint>(hint)...};
#endif
}

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_ONEDNN_HPP_
