#include "caffe/engines/onednn.hpp"

#include <omp.h>

#include <new>

#include "caffe/engines/cpu_device.hpp"
#include "caffe/engines/memory.hpp"
#include "caffe/engines/shares.hpp"
#include "caffe/util/memory_limit.hpp"

namespace caffe::engines {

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

void Primitive::operator()(std::unordered_map<int, memory> arguments) const {
  thread_local dnnl::stream stream(Cpu());
  thread_local Scratch scratch;
  if (const size_t size = scratchpad_.get_size()) {
    arguments[DNNL_ARG_SCRATCHPAD] = View(scratchpad_, scratch.Array(size));
  }
  primitive_.execute(stream, arguments);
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

void Sgemm(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  const auto multiply = [&](const Matrix& a, const Matrix& b, const Matrix& c) {
    const auto floats = [](const Matrix& m) {
      return static_cast<float*>(const_cast<void*>(m.values));
    };
    dnnl::error::wrap_c_api(
        dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', c.rows,
                   c.columns, a.columns, 1, floats(a), a.pitch, floats(b),
                   b.pitch, add, floats(c), c.pitch),
        "oneDNN could not multiply two matrices");
  };
  // oneDNN's own split has each thread pack all of a factor that may be large.
  constexpr int kUnit = 16, kLeastShare = 128;
  const int64_t longer = std::max(c.rows, c.columns);
  if (longer < kLeastShare * omp_get_max_threads()) return multiply(a, b, c);
  InShares(longer, kUnit, c.rows * c.columns * a.columns,
           [&](int64_t first, int64_t count) {
             c.rows > c.columns
                 ? multiply(a.Rows(first, count), b, c.Rows(first, count))
                 : multiply(a, b.Columns(first, count),
                            c.Columns(first, count));
           });
}

}  // namespace caffe::engines
