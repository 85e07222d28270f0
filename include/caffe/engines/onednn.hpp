// What the engines share in calling oneDNN, versions 2 and 3.

#ifndef CAFFE_ENGINES_ONEDNN_HPP_
#define CAFFE_ENGINES_ONEDNN_HPP_

#include <dnnl.hpp>
#include <tuple>
#include <unordered_map>

#include "caffe/engines/memory.hpp"

namespace caffe::engines {

using dnnl::memory;
using Tag = memory::format_tag;

inline const dnnl::engine& Cpu() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

inline void Run(const dnnl::primitive& primitive,
                const std::unordered_map<int, memory>& arguments) {
  thread_local dnnl::stream stream(Cpu());
  primitive.execute(stream, arguments);
  stream.wait();
}

inline memory::desc Floats(const memory::dims& dims, Tag tag) {
  return {dims, memory::data_type::f32, tag};
}

inline memory View(const memory::desc& desc, const float* data) {
  return {desc, Cpu(), const_cast<float*>(data)};
}

/// With `add`, a primitive adds to its output.
inline dnnl::primitive_attr Attributes(bool add) {
  dnnl::primitive_attr attributes;
  dnnl::post_ops after;
  if (add) after.append_sum();
  attributes.set_post_ops(after);
  return attributes;
}

/// Describes a primitive. `hint` holds the forward pass, for a backward one.
template <typename Primitive, typename... Hint, typename... Arguments>
typename Primitive::primitive_desc Describe(dnnl::primitive_attr attributes,
                                            const std::tuple<Hint...>& hint,
                                            const Arguments&... arguments) {
  // The caller lends a scratchpad, or each primitive would keep its own.
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR >= 3
  return {Cpu(), arguments..., std::get<Hint>(hint)..., attributes};
#else
  return {typename Primitive::desc(arguments...), attributes, Cpu(),
          std::get<Hint>(hint)...};
#endif
}

/// A row-major matrix. Its rows are `stride` apart, or dense.
inline memory::desc Matrix(int rows, int columns, int stride = 0) {
  return {{rows, columns},
          memory::data_type::f32,
          memory::dims{stride ? stride : columns, 1}};
}

inline memory::desc Transposed(const memory::desc& matrix) {
  return matrix.permute_axes({1, 0});
}

/// The matrix product c = a b, or c += a b.
class Product {
 public:
  Product(const memory::desc& a, const memory::desc& b, const memory::desc& c,
          bool add) {
    const auto desc =
        Describe<dnnl::matmul>(Attributes(add), std::tuple(), a, b, c);
    primitive_ = dnnl::matmul(desc);
    scratch_size_ = desc.scratchpad_desc().get_size();
    arguments_ = {{DNNL_ARG_SRC, View(desc.src_desc(), nullptr)},
                  {DNNL_ARG_WEIGHTS, View(desc.weights_desc(), nullptr)},
                  {DNNL_ARG_DST, View(desc.dst_desc(), nullptr)},
                  {DNNL_ARG_SCRATCHPAD, View(desc.scratchpad_desc(), nullptr)}};
  }

  void operator()(const float* a, const float* b, float* c) {
    thread_local Scratch scratch;
    arguments_[DNNL_ARG_SRC].set_data_handle(const_cast<float*>(a));
    arguments_[DNNL_ARG_WEIGHTS].set_data_handle(const_cast<float*>(b));
    arguments_[DNNL_ARG_DST].set_data_handle(c);
    arguments_[DNNL_ARG_SCRATCHPAD].set_data_handle(
        scratch.Arrays({scratch_size_})[0]);
    Run(primitive_, arguments_);
  }

 private:
  dnnl::matmul primitive_;
  size_t scratch_size_;
  std::unordered_map<int, memory> arguments_;
};

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_ONEDNN_HPP_
