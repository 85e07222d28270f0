// A 1 x 1 convolution is a matrix product on each image as Caffe stores it, so
// it needs none of the direct convolver's reorders. With a stride, the pixels
// that count are first gathered into a smaller image.

#include <algorithm>
#include <optional>
#include <vector>

#include "caffe/engines/convolver.hpp"
#include "caffe/engines/memory.hpp"
#include "caffe/engines/onednn.hpp"

namespace caffe::engines {
namespace {

class PointwiseConvolver : public Convolver {
 public:
  explicit PointwiseConvolver(const ConvShape& shape)
      : shape_(shape), pixels_(shape.out[0] * shape.out[1]) {
    for (int i = 0; shape.in != shape.out && i < pixels_; ++i) {
      places_.push_back(i / shape.out[1] * shape.stride[0] * shape.in[1] +
                        i % shape.out[1] * shape.stride[1]);
    }
  }

  void Forward(const float* x, const float* w, const float* bias,
               float* y) override {
    const ConvShape& s = shape_;
    if (!forward_) forward_.emplace(W(), X(), Y(), bias != nullptr);
    float* small = HostScratch({small_size()})[0];
    for (int i = 0; i < s.images; ++i, x += s.in_image(), y += s.out_image()) {
      for (int64_t c = 0; bias && c < s.out_channels; ++c) {
        std::fill_n(y + c * pixels_, pixels_, bias[c]);
      }
      (*forward_)(w, Gather(x, small), y);
    }
  }

  void Backward(const float* x, const float* w, const float* dy, float* dx,
                float* dw) override {
    const ConvShape& s = shape_;
    if (!data_) {
      weights_.emplace(Y(), Transposed(X()), W(), true);
      data_.emplace(TransposedW(), Y(), X(), false);
    }
    const auto scratch = HostScratch({small_size(), s.weights() * sizeof(*w)});
    float *small = scratch[0], *transposed_w = scratch[1];
    if (dx) Transpose(w, transposed_w);
    for (int i = 0; i < s.images; ++i, dy += s.out_image()) {
      const int64_t at = i * s.in_image();
      if (dw) (*weights_)(dy, Gather(x + at, small), dw);
      if (dx) (*data_)(transposed_w, dy, strided() ? small : dx + at);
      if (dx && strided()) Scatter(small, dx + at);
    }
  }

 private:
  memory::desc X() const { return Matrix(shape_.in_channels, pixels_); }
  memory::desc Y() const { return Matrix(shape_.out_channels, pixels_); }
  memory::desc W() const {
    return Matrix(shape_.out_channels, shape_.in_channels);
  }
  memory::desc TransposedW() const {
    return Matrix(shape_.in_channels, shape_.out_channels);
  }

  bool strided() const { return !places_.empty(); }
  size_t small_size() const {
    return sizeof(float) * shape_.in_channels * places_.size();
  }

  /// Once here, or each image's product would do it again.
  void Transpose(const float* w, float* transposed) const {
    const memory from = View(Transposed(W()), w);
    const memory to = View(TransposedW(), transposed);
    Run(dnnl::reorder(from, to), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  }

  const float* Gather(const float* image, float* small) const {
    if (!strided()) return image;
    float* next = small;
    for (int c = 0; c < shape_.in_channels; ++c) {
      for (const int place : places_) *next++ = image[place];
      image += shape_.in[0] * shape_.in[1];
    }
    return small;
  }

  void Scatter(const float* small, float* image) const {
    for (int c = 0; c < shape_.in_channels; ++c) {
      std::fill_n(image, shape_.in[0] * shape_.in[1], 0.f);
      for (const int place : places_) image[place] = *small++;
      image += shape_.in[0] * shape_.in[1];
    }
  }

  ConvShape shape_;
  int pixels_;
  std::vector<int> places_;
  std::optional<Product> forward_, data_, weights_;
};

}  // namespace

std::unique_ptr<Convolver> MakePointwiseConvolver(const ConvShape& shape) {
  return std::make_unique<PointwiseConvolver>(shape);
}

}  // namespace caffe::engines
