#include "caffe/engines/onednn.hpp"

#include <omp.h>

#include <map>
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
    arguments[DNNL_ARG_SCRATCHPAD] =
        View(scratchpad_, scratch.Arrays({size})[0]);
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

void Multiply(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  // oneDNN's own split has each thread pack all of a factor that may be large.
  constexpr int kUnit = 16, kLeastShare = 128;
  const int threads = omp_get_max_threads();
  const int64_t longer = std::max(c.rows, c.columns);
  if (threads > 1 && longer >= kLeastShare * threads &&
      c.rows * c.columns * a.columns >= 16 * kWorthThreads) {
    return ForEachShare(threads, [&](int i) {
      const auto share = [&](Matrix m) {
        const int64_t units = CeilDiv(longer, kUnit);
        const int64_t first = ShareStart(units, threads, i) * kUnit;
        m.values = At(m.values, m.type, m.transposed ? first : first * m.pitch);
        m.rows =
            std::min(ShareStart(units, threads, i + 1) * kUnit, longer) - first;
        return m;
      };
      c.rows > c.columns ? Multiply(share(a), b, share(c), add)
                         : Multiply(a, share(b.t()).t(), share(c.t()).t(), add);
    });
  }
  const auto describe = [](const Matrix& m) {
    return memory::desc(
        {m.rows, m.columns}, DataType(m.type),
        m.transposed ? memory::dims{1, m.pitch} : memory::dims{m.pitch, 1});
  };
  if (a.type == Type::kFloat) {
    const auto floats = [](const Matrix& m) {
      return static_cast<float*>(const_cast<void*>(m.values));
    };
    return dnnl::error::wrap_c_api(
        dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', c.rows,
                   c.columns, a.columns, 1, floats(a), a.pitch, floats(b),
                   b.pitch, add, floats(c), c.pitch),
        "oneDNN could not multiply two matrices");
  }
  constexpr size_t kMostShapes = 1024;
  thread_local std::map<std::array<int64_t, 11>, Primitive> products;
  if (products.size() > kMostShapes) products.clear();
  const std::array<int64_t, 11> key{c.rows,
                                    c.columns,
                                    a.columns,
                                    a.pitch,
                                    b.pitch,
                                    c.pitch,
                                    a.transposed,
                                    b.transposed,
                                    c.type == Type::kFloat,
                                    add,
                                    omp_get_max_threads()};
  if (!products.count(key)) {
    products[key] = Primitive(Describe<dnnl::matmul>(
        Attributes(add), std::tuple(), describe(a), describe(b), describe(c)));
  }
  products[key]({{DNNL_ARG_SRC, View(describe(a), a.values)},
                 {DNNL_ARG_WEIGHTS, View(describe(b), b.values)},
                 {DNNL_ARG_DST, View(describe(c), c.values)}});
}

}  // namespace caffe::engines
