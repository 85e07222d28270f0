// Gives each thread a slice of the batch and a convolver of its own.
//
// An image then stays in one core's cache from layer to layer. That matters on
// processors whose cores do not all share a cache, where handing the data of
// one stage to another thread can cost more than the arithmetic.

#include <memory>
#include <vector>

#include "caffe/engine/convolver.hpp"
#include "caffe/engine/cpu/cpu_device.hpp"
#include "caffe/system/host_memory.hpp"
#include "kernels/shares.hpp"

namespace caffe::engine {

using kernels::ForEachShare, kernels::ShareStart;

namespace {

class SlicedConvolver : public Convolver {
 public:
  SlicedConvolver(const ConvShape& shape, int slices, ConvolverMaker make)
      : shape_(shape), slices_(slices) {
    ForEachShare(slices, [&](int i) {
      ConvShape slice = shape;
      slice.images = first_image(i + 1) - first_image(i);
      slices_[i] = make(slice);
    });
  }

  void Pack(PackedWeights& weights) override {
    ForEachShare(1, [&](int) {
      for (const auto& slice : slices_) slice->Pack(weights);
    });
  }

  void Forward(const void* x, const float* w, const float* bias,
               void* y) override {
    ForEachShare(slices_.size(), [&](int i) {
      slices_[i]->Forward(In(x, i), w, bias, Out(y, i));
    });
  }

  void Backward(const void* x, const float* w, const void* dy, void* dx,
                bool adds, float* dw) override {
    // The first slice adds to dw itself; the others' sums follow in order.
    thread_local Scratch scratch;
    const int64_t count = dw ? shape_.weights() : 0;
    const std::vector<float*> sums = scratch.Arrays(
        std::vector<size_t>(slices_.size() - 1, count * sizeof(float)));
    ForEachShare(slices_.size(), [&](int i) {
      if (i > 0) std::fill_n(sums[i - 1], count, 0.f);
      slices_[i]->Backward(dw ? In(x, i) : nullptr, w, Out(dy, i),
                           dx ? In(dx, i) : nullptr, adds,
                           dw && i > 0 ? sums[i - 1] : dw);
    });
    ForEachPiece(count, [&](int64_t at, int size) {
      for (const float* sum : sums) AddFloats(size, sum + at, dw + at);
    });
  }

  bool can_add() const override { return slices_[0]->can_add(); }

 private:
  int64_t first_image(int slice) const {
    return ShareStart(shape_.images, slices_.size(), slice);
  }
  template <typename Void>
  Void* In(Void* x, int slice) const {
    return At(x, shape_.type, first_image(slice) * shape_.in_image());
  }
  template <typename Void>
  Void* Out(Void* y, int slice) const {
    return At(y, shape_.type, first_image(slice) * shape_.out_image());
  }

  ConvShape shape_;
  std::vector<std::unique_ptr<Convolver>> slices_;
};

}  // namespace

std::unique_ptr<Convolver> MakeSlicedConvolver(const ConvShape& shape,
                                               int slices,
                                               ConvolverMaker make) {
  return std::make_unique<SlicedConvolver>(shape, slices, make);
}

}  // namespace caffe::engine
