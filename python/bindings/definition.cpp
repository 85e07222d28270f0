#include "bindings.hpp"
#include "caffe/forks/translate.hpp"

namespace pycaffe {

void BindDefinition(py::module_& module) {
  module.def(
      "read_net",
      [](const Path& path, int phase) {
        REFUSE_IF(!caffe::Phase_IsValid(phase))
            << "phase is " << phase << ". Give caffe.TRAIN or caffe.TEST.";
        caffe::NetParameter file, net;
        caffe::ReadNetParamsFromTextFileOrDie(path, &file);
        file.mutable_state()->set_phase(caffe::Phase(phase));
        Net::FilterNet(file, &net);
        caffe::forks::Translate(file, &net);
        net.clear_state();
        return py::bytes(net.SerializeAsString());
      },
      py::arg("path"), py::arg("phase") = int{caffe::TEST},
      "A prototxt as Caffe runs it, as a serialized NetParameter: upgraded, "
      "filtered for the phase, and with other forks' spellings translated.");
}

}  // namespace pycaffe
