#include <chrono>
#include <optional>

#include "bindings.hpp"
#include "caffe/sgd_solvers.hpp"
#include "caffe/solver/snapshot_checks.hpp"

namespace pycaffe {
namespace {

using SGDSolver = caffe::SGDSolver<float>;
using caffe::SolverParameter;

// What a signal handler raised, until the solver has stopped.
thread_local std::exception_ptr interruption;

// Ctrl-C stops the solver between iterations, where its state is whole.
caffe::SolverAction::Enum CheckSignals() {
  // Taking the GIL from a busy thread costs more than a small step does.
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point due;
  if (interruption || Clock::now() < due) return caffe::SolverAction::NONE;
  due = Clock::now() + std::chrono::milliseconds(50);
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return caffe::SolverAction::NONE;
  interruption = std::make_exception_ptr(py::error_already_set());
  return caffe::SolverAction::STOP;
}

template <typename Work>
void Interruptibly(Work work) {
  interruption = nullptr;
  {
    py::gil_scoped_release unlocked;
    work();
  }
  if (interruption) std::rethrow_exception(std::exchange(interruption, {}));
}

SolverParameter ReadSolver(const Path& file) {
  SolverParameter param;
  caffe::ReadSolverParamsFromTextFileOrDie(file, &param);
  return param;
}

shared_ptr<Solver> MakeSolver(const SolverParameter& param) {
  py::gil_scoped_release unlocked;
  shared_ptr<Solver> solver(caffe::SolverRegistry<float>::CreateSolver(param));
  solver->SetActionFunction(CheckSignals);
  return solver;
}

template <typename Type, typename Base>
auto BindType(py::module_& module, const string& type) {
  return py::class_<Type, Base, shared_ptr<Type>>(
             module, (type + "Solver").c_str(), py::dynamic_attr())
      .def(py::init([type](const Path& file) {
             SolverParameter param = ReadSolver(file);
             param.set_type(type);
             return boost::static_pointer_cast<Type>(MakeSolver(param));
           }),
           py::arg("filename"));
}

struct SolverCallback final : Solver::Callback {
  SolverCallback(py::handle start, py::handle gradients_ready)
      : start(start), gradients_ready(gradients_ready) {}
  void on_start() override { Call(start); }
  void on_gradients_ready() override { Call(gradients_ready); }
  static void Call(py::handle function) {
    py::gil_scoped_acquire gil;
    function();
  }
  py::handle start, gradients_ready;
};

// A net's Python object holds its callbacks, so it must last as the solver
// does.
template <typename Nets>
py::object Cached(py::object solver, const char* name, const Nets& nets) {
  return solver.attr("__dict__").attr("setdefault")(name, py::cast(nets));
}

}  // namespace

void BindSolver(py::module_& module) {
  py::class_<SolverParameter>(module, "SolverParameter")
      .def_property_readonly("max_iter", &SolverParameter::max_iter)
      .def_property_readonly("display", &SolverParameter::display)
      .def_property_readonly("layer_wise_reduce",
                             &SolverParameter::layer_wise_reduce)
      .def_property("base_lr", &SolverParameter::base_lr,
                    &SolverParameter::set_base_lr);

  py::class_<Solver, shared_ptr<Solver>>(module, "Solver", py::dynamic_attr())
      .def_property_readonly("net",
                             [](py::object self) {
                               return Cached(self, "_net",
                                             self.cast<Solver&>().net());
                             })
      .def_property_readonly("test_nets",
                             [](py::object self) {
                               return Cached(self, "_test_nets",
                                             self.cast<Solver&>().test_nets());
                             })
      .def_property_readonly("iter", &Solver::iter)
      .def_property_readonly("param", &Solver::param)
      .def("add_callback",
           [](py::object self, py::function start, py::function ready) {
             self.cast<Solver&>().add_callback(KeepNew<SolverCallback>(
                 self, Keep(self, start), Keep(self, ready)));
           })
#ifdef USE_NCCL
      .def("add_callback",
           [](py::object self, caffe::NCCL<float>& nccl) {
             Keep(self, py::cast(&nccl));
             self.cast<Solver&>().add_callback(&nccl);
           })
#endif
      .def(
          "solve",
          [](Solver& solver, const std::optional<Path>& resume) {
            Interruptibly(
                [&] { solver.Solve(resume ? resume->c_str() : nullptr); });
          },
          py::arg("resume_file") = py::none())
      .def("step",
           [](Solver& solver, int iters) {
             Interruptibly([&] { solver.Step(iters); });
           })
      .def(
          "restore",
          [](Solver& solver, const Path& file) {
            solver.Restore(file.c_str());
          },
          WithoutGil())
      .def("snapshot", &Solver::Snapshot, WithoutGil())
      .def("share_weights",
           [](Solver& solver, Net& net) {
             net.ShareTrainedLayersWith(solver.net().get());
           })
      .def("apply_update", &Solver::ApplyUpdate, WithoutGil())
      .def_property_readonly("_current_step", &Solver::current_step)
      .def("_seek", &Solver::Seek, WithoutGil());

  BindType<SGDSolver, Solver>(module, "SGD")
      .def_property_readonly("lr", &SGDSolver::GetLearningRate)
      .def_property_readonly("_history", [](SGDSolver& solver) {
        return caffe::WholeHistory(*solver.net(), solver.history());
      });
  BindType<caffe::NesterovSolver<float>, SGDSolver>(module, "Nesterov");
  BindType<caffe::AdaGradSolver<float>, SGDSolver>(module, "AdaGrad");
  BindType<caffe::RMSPropSolver<float>, SGDSolver>(module, "RMSProp");
  BindType<caffe::AdaDeltaSolver<float>, SGDSolver>(module, "AdaDelta");
  BindType<caffe::AdamSolver<float>, SGDSolver>(module, "Adam");

  module.def("get_solver",
             [](const Path& file) { return MakeSolver(ReadSolver(file)); });
  module.def("_read_solver", [](const Path& file) {
    return py::bytes(ReadSolver(file).SerializeAsString());
  });
  module.def("_make_solver", [](const string& serialized) {
    SolverParameter param;
    CHECK(param.ParseFromString(serialized));
    return MakeSolver(param);
  });
}

}  // namespace pycaffe
