#ifndef KERNELS_LINES_HPP_
#define KERNELS_LINES_HPP_

#include <boost/align/aligned_allocator.hpp>
#include <vector>

namespace kernels {

/// A vector that starts on a cache line.
template <typename T>
using Lines = std::vector<T, boost::alignment::aligned_allocator<T, 64>>;

}  // namespace kernels

#endif  // KERNELS_LINES_HPP_
