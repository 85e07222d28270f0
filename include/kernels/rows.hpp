#ifndef KERNELS_ROWS_HPP_
#define KERNELS_ROWS_HPP_

/**
 * Kernels that are written once and run on either device.
 *
 * A row kernel is a struct of pointers and sizes, with
 *
 *     template <typename Lanes> void operator()(int row, Lanes lanes) const;
 *
 * The lanes share the row's work. They are a vector unit on the CPU, and a
 * block of threads on a GPU, all of which run the code outside these calls:
 *
 *     lanes.For(n, f)    calls f(i) for each i below n
 *     lanes.Sum(n, f)    the sum of f(i), in a fixed order
 *     lanes.Max(n, f)    their maximum
 *     lanes.Once(f)      calls f()
 *
 * Index i falls to the same lane in every call, so a loop may read what an
 * earlier one wrote at i. To add a kernel, list it in src/kernels/
 * row_kernels.hpp.
 */
namespace kernels {

/// Runs the kernel on each of `rows` rows, which are about `width` values long.
template <typename Kernel>
void RunRowsOnCpu(const Kernel& kernel, int rows, int width);
template <typename Kernel>
void RunRowsOnGpu(const Kernel& kernel, int rows, int width);

}  // namespace kernels

#endif  // KERNELS_ROWS_HPP_
