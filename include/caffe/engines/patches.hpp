// A patch is the input under the kernel at one output pixel: its pixels in
// order, with zeros for those in the padding.

#ifndef CAFFE_ENGINES_PATCHES_HPP_
#define CAFFE_ENGINES_PATCHES_HPP_

#include "caffe/engines/convolver.hpp"

namespace caffe::engines {

void GatherPatches(const ConvShape& shape, int images, const void* x,
                   void* patches);

/// The adjoint, which overwrites x or `adds` to it. The patches are floats for
/// any shape.
void SumPatches(const ConvShape& shape, int images, const float* patches,
                void* x, bool adds);

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_PATCHES_HPP_
