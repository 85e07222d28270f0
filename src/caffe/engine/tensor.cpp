#include "caffe/engine/tensor.hpp"

#include <algorithm>
#include <utility>

#include "caffe/engine/op.hpp"

namespace caffe::engine {

Tensor Tensor::Of(const Blob<float>& blob, bool diff, bool writable) {
  const shared_ptr<SyncedMemory>& home = diff ? blob.diff() : blob.data();
  const void* values =
      OnGpu()    ? writable ? home->mutable_gpu_data() : home->gpu_data()
      : writable ? home->mutable_cpu_data()
                 : home->cpu_data();
  // The blob may drop its memory while an operation still keeps this view.
  Memory memory(const_cast<void*>(values),
                [home, host = home->cpu_owner()](void*) {});
  return {DimsOf(blob), {}, std::move(memory), kBlob, home.get()};
}

Tensor Tensor::New(Device& device, Dims dims, Format format) {
  return {dims, format, device.pool.Borrow(dims.count() * SizeOf(format.type))};
}

bool Tensor::Has(Format other) const {
  return format.type == other.type &&
         (format.channels_last == other.channels_last || dims.channels == 1 ||
          dims.pixels == 1);
}

void Tensor::CopyTo(Device& device, const Tensor& other) const {
  Transposition shape{dims.images, dims.channels, dims.pixels, format.type,
                      other.format.type};
  if (format.channels_last == other.format.channels_last) {
    shape.columns *= std::exchange(shape.rows, 1);
  } else if (format.channels_last) {
    std::swap(shape.rows, shape.columns);
  }
  device.Transpose(shape, values(), other.values());
}

void Tensor::Show(Device& device, const Blob<float>& blob, bool diff) {
  const SyncedMemory* place = (diff ? blob.diff() : blob.data()).get();
  if (shown_in == place) return;
  REFUSE_IF(!(DimsOf(blob) == dims))
      << "A blob was reshaped in the middle of a pass.";
  CopyTo(device, Of(blob, diff, true));
  shown_in = place;
}

Format Call::FormatFor(Dims dims) const {
  return {true, dims.pixels > 1 ? precision : Type::kFloat};
}

Tensor Call::Take(int i, Format format, bool saved) {
  Tensor input = std::move(inputs[i]);
  if (input.Has(format) && !(saved && input.home == Tensor::kDoomedBlob)) {
    input.format = format;
    return input;
  }
  Tensor copy = Tensor::New(device, input.dims, format);
  input.CopyTo(device, copy);
  return copy;
}

Tensor& Call::Make(int i, Format format, const Tensor& old) {
  Result& result = results[i];
  Tensor& tensor = result.tensor = {result.dims, format};
  if (result.blob && tensor.Has({})) {
    tensor = Tensor::Of(*result.blob, backward, true);
    tensor.format = format;
  } else if (old.spare()) {
    tensor.memory = old.memory;
  } else {
    tensor = Tensor::New(device, result.dims, format);
  }
  return tensor;
}

Tensor Call::Sum(int first, Format format, bool last) {
  inputs.erase(std::remove_if(inputs.begin() + first, inputs.end(),
                              [](const Tensor& input) { return !input; }),
               inputs.end());
  Tensor sum = Take(first, format);
  const ChannelLayout flat{static_cast<int>(sum.dims.count()), 1, format.type};
  for (size_t i = first + 1; i < inputs.size(); ++i) {
    const Tensor term = Take(i, format);
    const Tensor& old = sum.spare() ? sum : term;
    Tensor next = last && i + 1 == inputs.size() ? Make(0, format, old)
                  : old.spare() ? Tensor{old.dims, format, old.memory}
                                : Tensor::New(device, old.dims, format);
    device.Map(flat, {}, sum.values(), term.values(), next.values());
    sum = std::move(next);
  }
  return sum;
}

}  // namespace caffe::engine
