#ifndef KERNELS_SGEMM_HPP_
#define KERNELS_SGEMM_HPP_

namespace kernels {

/// c = a b, or c += a b, by oneDNN on the CPU. All are dense and row-major, c
/// is m x n, and a flag says that a factor is stored transposed.
void Sgemm(bool flip_a, bool flip_b, int m, int n, int k, const float* a,
           const float* b, float* c, bool adds);

}  // namespace kernels

#endif  // KERNELS_SGEMM_HPP_
