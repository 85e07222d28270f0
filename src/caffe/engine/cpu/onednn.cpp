#include "caffe/engine/cpu/onednn.hpp"

#include <omp.h>

#include <new>

#include "caffe/engine/cpu/cpu_device.hpp"
#include "caffe/system/host_memory.hpp"
#include "caffe/system/memory_limit.hpp"

namespace caffe::engine {

const dnnl::engine& Cpu() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

bool CpuDevice::has_bfloat() const {
  return CpuHas(dnnl::cpu_isa::avx512_core_bf16);
}

std::unique_ptr<Device> MakeCpuDevice() {
  return std::make_unique<CpuDevice>([](size_t size) {
    ClaimMemory(size);
    Memory memory(Allocate(size), std::free);
    if (!memory) throw std::bad_alloc();
    return memory;
  });
}

Primitive::Primitive(const dnnl::primitive_desc_base& desc,
                     std::vector<int> arguments)
    : primitive_(desc.get()),
      order_(std::move(arguments)),
      scratchpad_(desc.scratchpad_desc().get_size()) {
  const auto declare = [&](int name) {
    arguments_[name] = {desc.query_md(dnnl::query::exec_arg_md, name), Cpu(),
                        DNNL_MEMORY_NONE};
  };
  for (const int name : order_) declare(name);
  if (scratchpad_) declare(DNNL_ARG_SCRATCHPAD);
}

void Primitive::operator()(std::initializer_list<const void*> arrays) const {
  thread_local dnnl::stream stream(Cpu());
  thread_local Scratch scratch;
  auto name = order_.begin();
  for (const void* array : arrays) {
    arguments_.at(*name++).set_data_handle(const_cast<void*>(array));
  }
  if (scratchpad_) {
    arguments_.at(DNNL_ARG_SCRATCHPAD)
        .set_data_handle(scratch.Array(scratchpad_));
  }
  primitive_.execute(stream, arguments_);
  stream.wait();
}

dnnl::primitive_attr Attributes(bool add, float slope) {
  dnnl::post_ops after;
  if (add) after.append_sum();
  if (slope != 1) {
#if DNNL_VERSION_MAJOR >= 3
    after.append_eltwise(dnnl::algorithm::eltwise_relu, slope, 0);
#else
    after.append_eltwise(1, dnnl::algorithm::eltwise_relu, slope, 0);
#endif
  }
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(after);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

}  // namespace caffe::engine
