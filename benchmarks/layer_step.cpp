// Caffe's side of layer_step.py: a solver whose net is Input plus CenterLoss.
// It is C++ because pycaffe has no doubles and cannot borrow device memory.
#include <google/protobuf/text_format.h>

#include <functional>

#include "caffe/caffe.hpp"

namespace {

enum Output { kLoss, kGradient, kCenters };

struct Stepper {
  std::function<void(void* features, void* labels)> step;
  std::function<const void*(Output)> read;
};

template <typename T>
Stepper* Make(const caffe::SolverParameter& param) {
  const boost::shared_ptr<caffe::Solver<T>> solver(
      caffe::SolverRegistry<T>::CreateSolver(param));
  const caffe::Net<T>* net = solver->net().get();
  const auto step = [solver, net](void* features, void* labels) {
    const auto lend = caffe::Caffe::mode() == caffe::Caffe::GPU
                          ? &caffe::Blob<T>::set_gpu_data
                          : &caffe::Blob<T>::set_cpu_data;
    (net->input_blobs()[0]->*lend)(static_cast<T*>(features), {});
    (net->input_blobs()[1]->*lend)(static_cast<T*>(labels), {});
    solver->Step(1);
  };
  const auto read = [net](Output output) {
    if (output == kLoss) return net->output_blobs()[0]->cpu_data();
    if (output == kGradient) return net->input_blobs()[0]->cpu_diff();
    return net->params()[0]->cpu_data();
  };
  return new Stepper{step, read};
}

}  // namespace

extern "C" {

Stepper* create(const char* solver, bool doubles, bool gpu) {
  FLAGS_minloglevel = google::GLOG_WARNING;
  if (gpu) caffe::RequireGpu(0);
  caffe::Caffe::set_mode(gpu ? caffe::Caffe::GPU : caffe::Caffe::CPU);
  caffe::SolverParameter param;
  CHECK(google::protobuf::TextFormat::ParseFromString(solver, &param));
  return doubles ? Make<double>(param) : Make<float>(param);
}

void destroy(Stepper* stepper) { delete stepper; }

void step(Stepper* stepper, void* features, void* labels) {
  stepper->step(features, labels);
}

const void* output(Stepper* stepper, int which) {
  return stepper->read(static_cast<Output>(which));
}
}
