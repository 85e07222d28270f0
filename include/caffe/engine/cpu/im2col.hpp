// A patch is the input under the kernel at one output pixel: for each group of
// channels, its pixels in order, with zeros for those in the padding.

#ifndef CAFFE_ENGINE_CPU_IM2COL_HPP_
#define CAFFE_ENGINE_CPU_IM2COL_HPP_

#include "caffe/engine/convolver.hpp"

namespace caffe::engine {

void Im2Col(const ConvShape& shape, int images, const void* x, void* patches);

/// The adjoint, which overwrites x or `adds` to it. The patches are floats for
/// any shape.
void Col2Im(const ConvShape& shape, int images, const float* patches, void* x,
            bool adds);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_CPU_IM2COL_HPP_
