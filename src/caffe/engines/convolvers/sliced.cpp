// Gives each thread a slice of the batch and a convolver of its own.
//
// An image then stays in one core's cache from layer to layer. That matters on
// processors whose cores do not all share a cache, where handing the data of
// one stage to another thread can cost more than the arithmetic.

#include <omp.h>

#include <exception>
#include <memory>
#include <vector>

#include "caffe/engines/convolver.hpp"
#include "caffe/engines/memory.hpp"
#include "caffe/engines/parallel.hpp"

namespace caffe::engines {
namespace {

class SlicedConvolver : public Convolver {
 public:
  SlicedConvolver(const ConvShape& shape, int slices, ConvolverMaker make)
      : shape_(shape), slices_(slices) {
    ForEachSlice([&](int i) {
      ConvShape slice = shape;
      slice.images = first_image(i + 1) - first_image(i);
      slices_[i] = make(slice);
    });
  }

  void Forward(const float* x, const float* w, const float* bias,
               float* y) override {
    ForEachSlice([&](int i) {
      slices_[i]->Forward(x + first_image(i) * shape_.in_image(), w, bias,
                          y + first_image(i) * shape_.out_image());
    });
  }

  void Backward(const float* x, const float* w, const float* dy, float* dx,
                float* dw) override {
    // The first slice adds to dw itself; the others' sums follow in order.
    thread_local Scratch scratch;
    const int64_t count = dw ? shape_.weights() : 0;
    const std::vector<float*> sums = scratch.Arrays(
        std::vector<size_t>(slices_.size() - 1, count * sizeof(float)));
    ForEachSlice([&](int i) {
      const int64_t at = first_image(i) * shape_.in_image();
      if (i > 0) std::fill_n(sums[i - 1], count, 0.f);
      slices_[i]->Backward(x + at, w, dy + first_image(i) * shape_.out_image(),
                           dx ? dx + at : nullptr,
                           dw && i > 0 ? sums[i - 1] : dw);
    });
    ForEachPiece(count, [&](int64_t at, int size) {
      for (const float* sum : sums) {
        for (int64_t j = at; j < at + size; ++j) dw[j] += sum[j];
      }
    });
  }

 private:
  int64_t first_image(int64_t slice) const {
    return slice * shape_.images / slices_.size();
  }

  template <typename Body>
  void ForEachSlice(const Body& body) {
    std::vector<std::exception_ptr> errors(slices_.size());
#pragma omp parallel for schedule(static)
    for (size_t i = 0; i < slices_.size(); ++i) {
      omp_set_num_threads(1);  // For oneDNN's plans; ends with the region.
      try {
        body(i);
      } catch (...) {
        errors[i] = std::current_exception();
      }
    }
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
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

}  // namespace caffe::engines
