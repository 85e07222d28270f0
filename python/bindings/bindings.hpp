#ifndef PYTHON_BINDINGS_BINDINGS_HPP_
#define PYTHON_BINDINGS_BINDINGS_HPP_

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <filesystem>
#include <memory>

#include "caffe/caffe.hpp"

PYBIND11_DECLARE_HOLDER_TYPE(T, boost::shared_ptr<T>)
// A list would be a copy, and `layer.blobs.add_blob` must change the layer.
PYBIND11_MAKE_OPAQUE(std::vector<boost::shared_ptr<caffe::Blob<float>>>)

namespace pycaffe {

namespace py = pybind11;
using boost::shared_ptr;
using std::string;
using std::vector;
using Path = std::filesystem::path;
using Blob = caffe::Blob<float>;
using BlobVec = vector<shared_ptr<Blob>>;
using Layer = caffe::Layer<float>;
using Net = caffe::Net<float>;
using Solver = caffe::Solver<float>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void BindBlob(py::module_& module);
void BindDefinition(py::module_& module);
void BindLayer(py::module_& module);
void BindLog(py::module_& module);
void BindNet(py::module_& module);
void BindPlan(py::module_& module);
void BindSolver(py::module_& module);
void BindReplicas(py::module_& module);

/// Blobs as a list of objects that may outlive their net.
inline py::list Share(const vector<Blob*>& blobs) {
  py::list shared;
  for (Blob* blob : blobs) shared.append(blob->shared_from_this());
  return shared;
}

/// A reference to a Python object that C++ may drop without the GIL.
inline shared_ptr<void> Hold(py::handle object) {
  return shared_ptr<void>(object.inc_ref().ptr(), [](PyObject* held) {
    py::gil_scoped_acquire gil;
    Py_DECREF(held);
  });
}

/// Keeps an object in the owner's __dict__, where the garbage collector sees
/// it: a callback often refers back to its net or solver.
inline py::handle Keep(py::handle owner, py::object object) {
  owner.attr("__dict__")
      .attr("setdefault")("_kept", py::list())
      .attr("append")(object);
  return object;
}

/// Makes a C++ object that lives as long as the owner.
template <typename T, typename... Args>
T* KeepNew(py::handle owner, Args... args) {
  T* object = new T(args...);
  Keep(owner, py::capsule(object, [](void* p) { delete static_cast<T*>(p); }));
  return object;
}

}  // namespace pycaffe

#endif  // PYTHON_BINDINGS_BINDINGS_HPP_
