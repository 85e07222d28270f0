// caffe._caffe: the extension module under Caffe's own Python package.
#include "bindings.hpp"

PYBIND11_MODULE(_caffe, module) {
  using namespace pycaffe;
  using caffe::Caffe;

  module.attr("__version__") = AS_STRING(CAFFE_VERSION);
  py::register_exception<caffe::Error>(module, "Error", PyExc_ValueError)
      .attr("__module__") = "caffe";

  module.def("set_mode_cpu", [] { Caffe::set_mode(Caffe::CPU); });
  module.def("set_mode_gpu", [] {
    caffe::RequireGpu(0);
    Caffe::set_mode(Caffe::GPU);
  });
  module.def("set_device", &Caffe::SetDevice);
  module.def("gpu_count", &caffe::GpuCount);
  module.def("set_random_seed", &Caffe::set_random_seed);

  py::class_<caffe::Timer>(module, "Timer")
      .def(py::init<>())
      .def("start", &caffe::Timer::Start)
      .def("stop", &caffe::Timer::Stop)
      .def_property_readonly("ms", &caffe::Timer::MilliSeconds);

  BindLog(module);
  BindBlob(module);
  BindLayer(module);
  BindNet(module);
  BindSolver(module);
  BindReplicas(module);
}
