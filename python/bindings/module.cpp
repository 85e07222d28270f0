// caffe._caffe: the extension module under Caffe's own Python package.
#include "bindings.hpp"
#include "caffe/system/threads.hpp"

PYBIND11_MODULE(_caffe, module) {
  using namespace pycaffe;
  using caffe::Caffe;

  module.attr("__version__") = AS_STRING(CAFFE_VERSION);
  static py::handle error_type =
      py::exception<caffe::Error>(module, "Error", PyExc_ValueError).release();
  static py::handle diverged_type =
      py::exception<caffe::Diverged>(module, "Diverged", error_type).release();
  error_type.attr("__module__") = "caffe";
  diverged_type.attr("__module__") = "caffe";
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const caffe::Error& error) {
      // It may quote a file's name or content, which need not be UTF-8.
      py::set_error(
          dynamic_cast<const caffe::Diverged*>(&error) ? diverged_type
                                                       : error_type,
          py::bytes(error.what()).attr("decode")("utf-8", "backslashreplace"));
    }
  });

  module.def("set_mode_cpu", [] { Caffe::set_mode(Caffe::CPU); });
  module.def("set_mode_gpu", [] {
    caffe::RequireGpu(0);
    Caffe::set_mode(Caffe::GPU);
  });
  module.def("set_device", &Caffe::SetDevice);
  module.def("_device", []() -> std::optional<int> {
    if (Caffe::mode() == Caffe::CPU) return std::nullopt;
    int device = 0;
#ifndef CPU_ONLY
    CUDA_CHECK(cudaGetDevice(&device));
#endif
    return device;
  });
  module.def(
      "cpu_count", &caffe::CpuCount,
      "The cores that this process may use, within its container's quota.");
  module.def("gpu_count", &caffe::GpuCount);
  module.def("set_random_seed", &Caffe::set_random_seed);

  py::class_<caffe::Timer>(module, "Timer")
      .def(py::init<>())
      .def("start", &caffe::Timer::Start)
      .def("stop", &caffe::Timer::Stop)
      .def_property_readonly("ms", &caffe::Timer::MilliSeconds);

  BindLog(module);
  BindDefinition(module);
  BindBlob(module);
  BindLayer(module);
  BindNet(module);
  BindPlan(module);
  BindSolver(module);
  BindReplicas(module);
}
