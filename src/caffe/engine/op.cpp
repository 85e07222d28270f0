#include "caffe/engine/op.hpp"

#include <algorithm>
#include <utility>

#include "caffe/layers/rows.hpp"

namespace caffe::engine {

Value Emitter::Write(int i, Format format) {
  Output& output = outputs[i];
  output.value = Temporary(output.dims, format);
  if (output.value->Has({})) {
    output.value->blob = output.blob;
    output.value->diff = backward;
  }
  return output.value;
}

Value Emitter::Convert(const Value& value, Format format) {
  if (value->Has(format)) return value;
  const Value copy = Temporary(value->dims, format);
  Copy(value, copy);
  return copy;
}

void Emitter::Copy(const Value& from, const Value& to) {
  const Dims dims = from->dims;
  Transposition shape{dims.images, dims.channels, dims.pixels,
                      from->format.type, to->format.type};
  if (from->format.channels_last == to->format.channels_last) {
    shape.columns *= std::exchange(shape.rows, 1);
  } else if (from->format.channels_last) {
    std::swap(shape.rows, shape.columns);
  }
  Emit(from->Has(to->format) ? "copy" : "convert", {from}, {{to}},
       [=, &device = device] {
         device.Transpose(shape, Address(from), Address(to));
       });
}

Value Emitter::Sum(int first, Format format, bool is_output) {
  inputs.erase(std::remove(inputs.begin() + first, inputs.end(), nullptr),
               inputs.end());
  Value sum = Read(first, format);
  for (size_t i = first + 1; i < inputs.size(); ++i) {
    const Value term = Read(i, format);
    const Value next = is_output && i + 1 == inputs.size()
                           ? Write(0, format)
                           : Temporary(sum->dims, format);
    Emit("add", {sum, term}, {{next, {sum, term}}}, [=, &device = device] {
      device.Map(sum->flat(), {}, Address(sum), Address(term), Address(next));
    });
    sum = next;
  }
  return sum;
}

Value Emitter::Save(const Value& value) {
  if (!value || !trains) return value;
  value->saved_for = std::min(value->saved_for, layer);
  saved.push_back(value);
  return value;
}

Format Emitter::ChannelsLast() const {
  const auto rounded = [](const Value& x) {
    return x->format.type == Type::kBfloat && x->dims.pixels > 1;
  };
  return {true, std::all_of(inputs.begin(), inputs.end(), rounded)
                    ? Type::kBfloat
                    : Type::kFloat};
}

Instruction& Emitter::Emit(std::string name, std::vector<Value> reads,
                           std::vector<Instruction::Output> writes,
                           std::function<void()> run) {
  Instruction& instruction = schedule.instructions.emplace_back();
  instruction.name = std::move(name);
  for (const Value& value : reads) {
    if (value) instruction.inputs.push_back(value);
  }
  for (const auto& output : writes) {
    if (output.value) instruction.outputs.push_back(output);
  }
  instruction.run = std::move(run);
  instruction.layer = layer;
  instruction.scope = &scope;
  return instruction;
}

const float* Weights(Layer<float>* layer, int blob) {
  return rows::Data(layer->blobs()[blob].get());
}

float* WeightGradient(Layer<float>* layer, int blob) {
  return Learns(layer, blob) ? rows::MutableDiff(layer->blobs()[blob].get())
                             : nullptr;
}

}  // namespace caffe::engine
