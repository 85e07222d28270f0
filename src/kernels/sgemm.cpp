#include "kernels/sgemm.hpp"

#include <dnnl.hpp>

#include "kernels/shares.hpp"

namespace kernels {

void Sgemm(bool flip_a, bool flip_b, int m, int n, int k, const float* a,
           const float* b, float* c, bool adds) {
  const auto multiply = [&](int64_t row, int64_t rows, int64_t column,
                            int64_t columns) {
    dnnl::error::wrap_c_api(
        dnnl_sgemm(flip_a ? 'T' : 'N', flip_b ? 'T' : 'N',
                   std::min(rows, m - row), std::min(columns, n - column), k, 1,
                   a + row * (flip_a ? 1 : k), flip_a ? m : k,
                   b + column * (flip_b ? k : 1), flip_b ? k : n, adds,
                   c + row * n + column, n),
        "oneDNN could not multiply two matrices");
  };
  // oneDNN's own split has each thread pack all of a factor that may be large,
  // and spin at barriers.
  constexpr int kUnit = 16, kLong = 256;
  const int longer = std::max(m, n);
  if (longer < std::max(kLong, kUnit * omp_get_max_threads()) && m > 1)
    return multiply(0, m, 0, n);
  // Reading a weight takes as long as several products with it.
  const int64_t products = std::max<int64_t>(m, 8) * n * k;
  InShares(longer, kUnit, products, [&](int64_t first, int64_t count) {
    m > n ? multiply(first, count, 0, n) : multiply(0, m, first, count);
  });
}

}  // namespace kernels
