#include "bindings.hpp"

namespace pycaffe {
namespace {

/// The C++ half of a subclass of caffe.Layer.
class PythonLayer : public Layer {
 public:
  using Layer::Layer;
  const char* type() const override { return "Python"; }

  void LayerSetUp(const vector<Blob*>& bottom,
                  const vector<Blob*>& top) override {
    REFUSE_IF(phase_ == caffe::TRAIN && caffe::Caffe::solver_count() > 1 &&
              !caffe::Caffe::multiprocess())
        << "A Python layer needs one process for each GPU. Use mpirun.";
    py::gil_scoped_acquire gil;
    self().attr("param_str") = layer_param_.python_param().param_str();
    self().attr("phase") = static_cast<int>(phase_);
    self().attr("setup")(Share(bottom), Share(top));
  }

  void Reshape(const vector<Blob*>& bottom, const vector<Blob*>& top) override {
    py::gil_scoped_acquire gil;
    self().attr("reshape")(Share(bottom), Share(top));
  }

 protected:
  void Forward_cpu(const vector<Blob*>& bottom,
                   const vector<Blob*>& top) override {
    py::gil_scoped_acquire gil;
    self().attr("forward")(Share(bottom), Share(top));
  }

  void Backward_cpu(const vector<Blob*>& top,
                    const vector<bool>& propagate_down,
                    const vector<Blob*>& bottom) override {
    py::gil_scoped_acquire gil;
    self().attr("backward")(Share(top), propagate_down, Share(bottom));
  }

 private:
  py::object self() {
    return py::cast(static_cast<Layer*>(this),
                    py::return_value_policy::reference);
  }
};

py::object LayerClass(const caffe::PythonParameter& python) {
  REFUSE_IF(python.module().empty())
      << "Name the layer's `module` and `layer` in python_param.";
  py::module_ module;
  try {
    module = py::module_::import(python.module().c_str());
  } catch (py::error_already_set& error) {
    // Any other error is in the user's code, and its traceback shows where.
    REFUSE_IF(error.matches(PyExc_ModuleNotFoundError))
        << "Cannot import '" << python.module()
        << "': " << string(py::str(error.value()))
        << ". Install that, or put its folder on PYTHONPATH.";
    throw;
  }
  REFUSE_IF(!py::hasattr(module, python.layer().c_str()))
      << "'" << python.module() << "' has no class '" << python.layer() << "'.";
  return module.attr(python.layer().c_str());
}

shared_ptr<Layer> CreatePythonLayer(const caffe::LayerParameter& param) {
  py::gil_scoped_acquire gil;
  const caffe::PythonParameter& python = param.python_param();
  const py::object layer = LayerClass(python)(param);
  REFUSE_IF(!py::isinstance<Layer>(layer))
      << python.module() << "." << python.layer()
      << " must be a subclass of caffe.Layer.";
  // The net owns the Python object, which owns the C++ half.
  return shared_ptr<Layer>(Hold(layer), layer.cast<Layer*>());
}

// A Python layer that leaves one of these out has nothing to do there.
template <void (Layer::*method)(const vector<Blob*>&, const vector<Blob*>&)>
void UnlessPython(Layer& layer, const vector<Blob*>& bottom,
                  const vector<Blob*>& top) {
  if (!dynamic_cast<PythonLayer*>(&layer)) (layer.*method)(bottom, top);
}

}  // namespace

void BindLayer(py::module_& module) {
  py::class_<caffe::LayerParameter>(module, "LayerParameter");
  py::class_<Layer, shared_ptr<Layer>>(module, "Layer")
      .def(py::init([](const caffe::LayerParameter& param) -> Layer* {
        return new PythonLayer(param);
      }))
      .def_property_readonly("blobs", &Layer::blobs)
      .def_property_readonly("type", &Layer::type)
      .def("setup", &UnlessPython<&Layer::LayerSetUp>)
      .def("reshape", &UnlessPython<&Layer::Reshape>);
  module.def("layer_type_list", &caffe::LayerRegistry<float>::LayerTypeList);
  // Registered here, so that libcaffe needs no Python.
  caffe::LayerRegistry<float>::AddCreator("Python", CreatePythonLayer);
}

}  // namespace pycaffe
