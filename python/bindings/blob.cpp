#include <pybind11/stl_bind.h>

#include "bindings.hpp"

namespace pycaffe {
namespace {

// The array holds the memory, not the blob, which drops its memory when it
// grows, shares another's or takes a data layer's next batch.
py::array View(const Blob& blob, bool diff, bool writable) {
  REFUSE_IF(blob.hidden[diff])
      << "The net shares its memory, so this blob does not hold its "
      << (diff ? "diff" : "data") << ". Name it in share_memory(keep=[...]).";
  if (blob.count() == 0) return py::array_t<float>(blob.shape());
  caffe::SyncedMemory& memory = *(diff ? blob.diff() : blob.data());
  const void* values = writable ? memory.mutable_cpu_data() : memory.cpu_data();
  py::capsule owner(new shared_ptr<void>(memory.cpu_owner()), [](void* held) {
    delete static_cast<shared_ptr<void>*>(held);
  });
  py::array_t<float> array(blob.shape(), static_cast<const float*>(values),
                           owner);
  if (!writable) array.attr("setflags")(py::arg("write") = false);
  return array;
}

vector<int> Shape(const py::args& sizes) {
  vector<int> shape;
  for (py::handle size : sizes) {
    const py::object index =
        py::module_::import("operator").attr("index")(size);
    REFUSE_IF(index < py::int_(0) || index > py::int_(INT_MAX))
        << "An axis of a blob cannot have size " << string(py::str(index))
        << ". Give 0 to 2^31 - 1.";
    shape.push_back(index.cast<int>());
  }
  return shape;
}

}  // namespace

void BindBlob(py::module_& module) {
  py::class_<Blob, shared_ptr<Blob>>(module, "Blob")
      .def_property_readonly(
          "shape", [](const Blob& b) { return py::tuple(py::cast(b.shape())); })
      .def_property_readonly("num", &Blob::num)
      .def_property_readonly("channels", &Blob::channels)
      .def_property_readonly("height", &Blob::height)
      .def_property_readonly("width", &Blob::width)
      .def_property_readonly("count", [](const Blob& b) { return b.count(); })
      .def("reshape", [](Blob& b, py::args sizes) { b.Reshape(Shape(sizes)); })
#ifndef CPU_ONLY
      .def_property_readonly(
          "_gpu_data_ptr",
          [](Blob& b) { return uintptr_t(b.mutable_gpu_data()); })
      .def_property_readonly(
          "_gpu_diff_ptr",
          [](Blob& b) { return uintptr_t(b.mutable_gpu_diff()); })
#endif
      .def_property_readonly("data",
                             [](const Blob& b) { return View(b, false, true); })
      .def_property_readonly("diff",
                             [](const Blob& b) { return View(b, true, true); })
      .def(
          "read", [](const Blob& b) { return View(b, false, false); },
          "A read-only view of the data, which leaves the GPU's copy valid.");

  py::bind_vector<BlobVec>(module, "BlobVec")
      .def("add_blob", [](BlobVec& blobs, py::args sizes) {
        blobs.emplace_back(new Blob(Shape(sizes)));
      });
}

}  // namespace pycaffe
