#include "caffe/engine/plan.hpp"

#include "bindings.hpp"

namespace pycaffe {

void BindPlan(py::module_& module) {
  py::reinterpret_borrow<py::class_<Net, shared_ptr<Net>>>(module.attr("Net"))
      .def("share_memory",
           py::overload_cast<Net&, const vector<string>&>(
               &caffe::engine::ShareMemory),
           py::arg("keep") = vector<string>(),
           "Run faster and in less memory. From now on only the inputs, the "
           "outputs, the parameters and the blobs in `keep` can be read.")
      .def(
          "plan",
          [](Net& net) {
            std::ostringstream text;
            caffe::engine::PrintPlan(net, text);
            return text.str();
          },
          "What `caffe plan` prints: the instructions of a pass, and its "
          "memory.");
  module.def("has_bfloat16", &caffe::engine::HasBfloat16,
             "Whether nets in the current mode follow `precision: BFLOAT16`.");
}

}  // namespace pycaffe
