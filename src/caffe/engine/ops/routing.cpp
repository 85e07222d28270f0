// The layers that only move values. The plan runs them so that tensors need not
// return to Caffe's form around them.

#include "caffe/engine/op.hpp"

namespace caffe::engine {
namespace {

class SplitOp : public Op {
 public:
  SplitOp(const Blob<float>& bottom, const Blobs& tops)
      : bottom_(bottom), tops_(tops) {}

  void Forward(Call& call) override {
    format_ = call.inputs[0].format;
    for (size_t i = 0; i < tops_.size(); ++i) {
      tops_[i]->ShareData(bottom_);
      call.results[i].tensor = call.inputs[0];
    }
  }

  void Backward(Call& call) override {
    if (call.results[0].wanted)
      call.results[0].tensor = call.Sum(0, format_, true);
  }

 private:
  const Blob<float>& bottom_;
  Blobs tops_;
  Format format_;
};

/// Lays the inputs' channels side by side, and cuts them up as the results'. So
/// it is its own gradient.
class RegroupingOp : public Op {
 public:
  void Forward(Call& call) override {
    const Format format = call.FormatFor(call.inputs[0].dims);
    const Type type = format.type;
    for (size_t k = 0; k < call.results.size(); ++k) {
      if (call.results[k].wanted) call.Make(k, format);
    }
    size_t k = 0;
    int filled = 0;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      const Tensor from = call.Take(i, format);
      for (int taken = 0, has = from.dims.channels; taken < has;) {
        const int needs = call.results[k].dims.channels;
        const int width = std::min(has - taken, needs - filled);
        if (const Tensor& to = call.results[k].tensor) {
          call.device.CopyRows(type, from.layout().outer, width,
                               At(from.values(), type, taken), has,
                               At(to.values(), type, filled), needs);
        }
        taken += width;
        filled = (filled + width) % needs;
        k += filled == 0;
      }
    }
  }

  void Backward(Call& call) override { Forward(call); }
};

class ShuffleOp : public Op {
 public:
  explicit ShuffleOp(int groups) : groups_(groups) {}

  void Forward(Call& call) override {
    const Format format = call.FormatFor(call.inputs[0].dims);
    const Tensor from = call.Take(0, format);
    const int channels = from.dims.channels;
    const int rows = call.backward ? channels / groups_ : groups_;
    call.device.Transpose(
        {from.layout().outer, rows, channels / rows, format.type, format.type},
        from.values(), call.Make(0, format).values());
  }

  void Backward(Call& call) override {
    if (call.results[0].wanted) Forward(call);
  }

 private:
  int groups_;
};

}  // namespace

std::unique_ptr<Op> MakeSplit(const Blob<float>& bottom, const Blobs& tops) {
  return std::make_unique<SplitOp>(bottom, tops);
}

std::unique_ptr<Op> MakeRegrouping() {
  return std::make_unique<RegroupingOp>();
}

std::unique_ptr<Op> MakeShuffle(int groups) {
  return std::make_unique<ShuffleOp>(groups);
}

}  // namespace caffe::engine
