#include <optional>

#include "bindings.hpp"
#include "caffe/layers/memory_data_layer.hpp"

namespace pycaffe {
namespace {

shared_ptr<Net> MakeNet(const Path& file, int phase, int level,
                        const std::optional<vector<string>>& stages,
                        const std::optional<Path>& weights) {
  REFUSE_IF(!caffe::Phase_IsValid(phase))
      << "phase is " << phase << ". Give caffe.TRAIN or caffe.TEST.";
  py::gil_scoped_release unlocked;
  shared_ptr<Net> net(
      new Net(file, caffe::Phase(phase), level, stages ? &*stages : nullptr));
  if (weights) net->CopyTrainedLayersFrom(*weights);
  return net;
}

// The layer reads the array in place, so a converted copy would not do.
float* InputValues(py::array& array, const char* name,
                   const vector<py::ssize_t>& shape) {
  using Expected = py::array_t<float, py::array::c_style>;
  REFUSE_IF(!py::isinstance<Expected>(array))
      << "The " << name << " must be C-contiguous float32. Pass "
      << "numpy.ascontiguousarray(" << name << ", 'float32').";
  const py::object expected = py::tuple(py::cast(shape));
  REFUSE_IF(!expected.equal(array.attr("shape")))
      << "The " << name << " must have shape " << string(py::str(expected))
      << ", not " << string(py::str(array.attr("shape"))) << ".";
  return static_cast<float*>(array.mutable_data());
}

void SetInputArrays(Net& net, py::array data, py::array labels) {
  auto* layer =
      net.layers().empty()
          ? nullptr
          : dynamic_cast<caffe::MemoryDataLayer<float>*>(net.layers()[0].get());
  REFUSE_IF(!layer) << "set_input_arrays needs MemoryData as the first layer.";
  const py::ssize_t rows = py::len(data);
  REFUSE_IF(rows == 0 || rows % layer->batch_size())
      << "There are " << rows << " rows. Give a multiple of the batch size, "
      << layer->batch_size() << ".";
  layer->Reset(
      InputValues(data, "data",
                  {rows, layer->channels(), layer->height(), layer->width()}),
      InputValues(labels, "labels", {rows, 1, 1, 1}), rows,
      Hold(py::make_tuple(data, labels)));
}

struct NetCallback final : Net::Callback {
  explicit NetCallback(py::handle function) : function(function) {}
  void run(int layer) override {
    py::gil_scoped_acquire gil;
    function(layer);
  }
  py::handle function;
};

template <void (Net::*add)(Net::Callback*)>
void AddCallback(py::object net, py::function function) {
  (net.cast<Net&>().*add)(KeepNew<NetCallback>(net, Keep(net, function)));
}

void Save(const Net& net, const Path& file) {
  caffe::NetParameter param;
  net.ToProto(&param);
  caffe::WriteProtoToBinaryFile(param, file.c_str());
}

}  // namespace

void BindNet(py::module_& module) {
  py::class_<Net, shared_ptr<Net>>(module, "Net", py::dynamic_attr())
      .def(py::init(&MakeNet), py::arg("network_file"), py::arg("phase"),
           py::arg("level") = 0, py::arg("stages") = py::none(),
           py::arg("weights") = py::none())
      .def(py::init([](const Path& file, const Path& weights, int phase) {
        return MakeNet(file, phase, 0, std::nullopt, weights);
      }))
      .def("_forward", &Net::ForwardFromTo, WithoutGil())
      .def("_backward", &Net::BackwardFromTo, WithoutGil())
      .def("reshape", &Net::Reshape)
      .def("clear_param_diffs", &Net::ClearParamDiffs)
      .def("copy_from",
           [](Net& net, const Path& file) { net.CopyTrainedLayersFrom(file); })
      .def("share_with",
           [](Net& net, Net& other) { net.ShareTrainedLayersWith(&other); })
      .def("save", &Save)
      .def("save_hdf5", [](Net& net, const Path& file) { net.ToHDF5(file); })
      .def("load_hdf5",
           [](Net& net, const Path& file) {
             net.CopyTrainedLayersFromHDF5(file);
           })
      .def("_clear_states",
           [](Net& net) {
             for (auto* state : net.states()) state->Clear();
           })
      .def_property_readonly("_rates", &Net::params_lr)
      .def_property_readonly("_layer_need_backward", &Net::layer_need_backward)
      .def_property_readonly("_bottom_need_backward",
                             &Net::bottom_need_backward)
      .def("_bottom_ids", &Net::bottom_ids)
      .def("_top_ids", &Net::top_ids)
      .def("_set_input_arrays", &SetInputArrays)
      .def("before_forward", &AddCallback<&Net::add_before_forward>)
      .def("after_forward", &AddCallback<&Net::add_after_forward>)
      .def("before_backward", &AddCallback<&Net::add_before_backward>)
      .def("after_backward", &AddCallback<&Net::add_after_backward>)
#ifdef USE_NCCL
      .def("after_backward",
           [](py::object net, caffe::NCCL<float>& nccl) {
             Keep(net, py::cast(&nccl));
             net.cast<Net&>().add_after_backward(&nccl);
           })
#endif
      .def_property_readonly("layers", &Net::layers)
      .def_property_readonly("_blobs", &Net::blobs)
      .def_property_readonly("_blob_loss_weights", &Net::blob_loss_weights)
      .def_property_readonly("_blob_names", &Net::blob_names)
      .def_property_readonly("_layer_names", &Net::layer_names)
      .def_property_readonly("_inputs", &Net::input_blob_indices)
      .def_property_readonly("_outputs", &Net::output_blob_indices)
      .def_property_readonly(
          "_learnable", [](Net& net) { return Share(net.learnable_params()); });
}

}  // namespace pycaffe
