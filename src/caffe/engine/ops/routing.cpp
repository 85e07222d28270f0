// The layers that only move values. The engine runs them so that tensors need
// not return to Caffe's layout around them.

#include "caffe/engine/op.hpp"

namespace caffe::engine {
namespace {

class SplitOp : public Op {
 public:
  SplitOp(const Blob<float>& bottom, const Blobs& tops)
      : bottom_(bottom), tops_(tops) {}

  Gradient Forward(Emitter& e) override {
    e.Emit("", {}, {}, [this] {
       for (Blob<float>* top : tops_) top->ShareData(bottom_);
     }).has_effects = true;
    for (auto& output : e.outputs) output.value = e.inputs[0];
    return [format = e.inputs[0]->format](Emitter& e) {
      e.outputs[0].value = e.Sum(0, format, true);
    };
  }

 private:
  const Blob<float>& bottom_;
  const Blobs tops_;
};

/// Lays the inputs' channels side by side, and cuts them up as the outputs'. So
/// it is its own gradient.
class ConcatOrSliceOp : public Op {
 public:
  explicit ConcatOrSliceOp(const std::string& type) : type_(type) {}

  Gradient Forward(Emitter& e) override {
    const Format format = e.ChannelsLast();
    Regroup(e, format, type_);
    return [=](Emitter& e) { Regroup(e, format, type_ + " backward"); };
  }

 private:
  static void Regroup(Emitter& e, Format format, const std::string& name) {
    std::vector<Value> inputs;
    for (size_t i = 0; i < e.inputs.size(); ++i)
      inputs.push_back(e.Read(i, format));
    int start = 0;
    for (size_t k = 0; k < e.outputs.size();
         start += e.outputs[k++].dims.channels) {
      const Value to = e.Write(k, format);
      e.Emit(name, inputs, {{to}}, [=, &device = e.device] {
        int at =
            -start;  // Where the input's channels begin among the output's.
        for (const Value& from : inputs) {
          const int has = from->dims.channels, needs = to->dims.channels;
          const int first = std::max(at, 0),
                    width = std::min(at + has, needs) - first;
          if (width > 0) {
            device.CopyRows(format.type, to->by_channel().outer, width,
                            At(Address(from), format.type, first - at), has,
                            At(Address(to), format.type, first), needs);
          }
          at += has;
        }
      });
    }
  }

  const std::string type_;
};

class ShuffleChannelOp : public Op {
 public:
  explicit ShuffleChannelOp(int groups) : groups_(groups) {}

  Gradient Forward(Emitter& e) override {
    const Format format = e.ChannelsLast();
    Shuffle(e, format, groups_);
    return [=](Emitter& e) {
      Shuffle(e, format, e.outputs[0].dims.channels / groups_);
    };
  }

 private:
  /// Transposes each pixel's channels, as a matrix with these rows.
  static void Shuffle(Emitter& e, Format format, int rows) {
    const Value from = e.Read(0, format), to = e.Write(0, format);
    e.Emit("ShuffleChannel", {from}, {{to}}, [=, &device = e.device] {
      const auto [pixels, channels, type] = from->by_channel();
      device.Transpose({pixels, rows, channels / rows, type, type},
                       Address(from), Address(to));
    });
  }

  const int groups_;
};

}  // namespace

std::unique_ptr<Op> MakeSplit(const Blob<float>& bottom, const Blobs& tops) {
  return std::make_unique<SplitOp>(bottom, tops);
}

std::unique_ptr<Op> MakeConcatOrSlice(const std::string& type) {
  return std::make_unique<ConcatOrSliceOp>(type);
}

std::unique_ptr<Op> MakeShuffleChannel(int groups) {
  return std::make_unique<ShuffleChannelOp>(groups);
}

}  // namespace caffe::engine
