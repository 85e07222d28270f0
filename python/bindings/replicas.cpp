#include "caffe/replicas.hpp"

#include <omp.h>

#include "bindings.hpp"
#include "caffe/engine/plan.hpp"
#include "caffe/solver/launcher.hpp"

int CaffeToolMain(int argc, char** argv);

namespace pycaffe {
namespace {

/// Joins a solver to the other ranks through a Python all-gather.
class PythonReplicas : public caffe::Replicas, public Solver::Callback {
 public:
  PythonReplicas(Net* net, py::handle all_gather)
      : net_(net), all_gather_(all_gather) {}

 protected:
  void on_start() override { BeginStep(); }
  void on_gradients_ready() override { EndStep(net_->states()); }
  vector<string> AllGather(const string& mine) override {
    py::gil_scoped_acquire gil;
    return all_gather_(py::bytes(mine)).cast<vector<string>>();
  }

 private:
  Net* net_;
  py::handle all_gather_;
};

/// Hands `caffe train` to a caffe.mpi.World.
class PythonLauncher : public caffe::Launcher {
 public:
  explicit PythonLauncher(py::object world) : world_(world) {
    if (!world.is_none()) Set(this);
  }
  ~PythonLauncher() override { Set(nullptr); }

  int ChooseGpu(const vector<int>& gpus) override {
    py::gil_scoped_acquire gil;
    return gpus[world_.attr("local_rank").cast<int>() % gpus.size()];
  }

  void Train(const caffe::SolverParameter& param, const string& snapshot,
             const caffe::ActionCallback& requested_action) override {
    py::gil_scoped_acquire gil;
    const py::object solver = world_.attr("_replicate")(
        py::bytes(param.SerializeAsString()), snapshot);
    if (caffe::Caffe::root_solver()) {
      solver.cast<Solver&>().SetActionFunction(requested_action);
    }
    caffe::engine::ShareMemory(solver.cast<Solver&>());
    world_.attr("solve")(solver);
  }

 private:
  py::object world_;
};

int RunCaffeTool(vector<string> arguments, py::object world) {
  // glog keeps the program's name for as long as the process lives.
  auto& kept = *new vector<string>(std::move(arguments));
  vector<char*> argv;
  for (string& argument : kept) argv.push_back(argument.data());
  argv.push_back(nullptr);
  const PythonLauncher launcher(world);
  py::gil_scoped_release unlocked;
  return CaffeToolMain(kept.size(), argv.data());
}

#ifdef USE_NCCL
void BindNccl(py::module_& module) {
  using NCCL = caffe::NCCL<float>;
  py::class_<NCCL, shared_ptr<NCCL>>(module, "NCCL")
      .def(py::init([](shared_ptr<Solver> solver, const string& uid) {
        REFUSE_IF(uid.size() != NCCL_UNIQUE_ID_BYTES)
            << "Pass the bytes that NCCL.new_uid() returned on rank 0.";
        py::gil_scoped_release unlocked;
        return new NCCL(solver, uid);
      }))
      .def_static("new_uid", [] { return py::bytes(NCCL::new_uid()); })
      .def("bcast", &NCCL::Broadcast, WithoutGil());
  module.def("has_nccl", [] { return true; });
}
#else
void BindNccl(py::module_& module) {
  struct NoNccl {};
  py::class_<NoNccl>(module, "NCCL").def(py::init([](py::args) {
    caffe::RequireGpu(0);
    return NoNccl();
  }));
  module.def("has_nccl", [] { return false; });
}
#endif

}  // namespace

void BindReplicas(py::module_& module) {
  using caffe::Caffe;
  module.def("solver_count", &Caffe::solver_count);
  module.def("set_solver_count", &Caffe::set_solver_count);
  module.def("solver_rank", &Caffe::solver_rank);
  module.def("set_solver_rank", &Caffe::set_solver_rank);
  module.def("set_multiprocess", &Caffe::set_multiprocess);
  module.def("_launched_ranks", &caffe::LaunchedRanks);
  module.def("_set_threads", [](int count) { omp_set_num_threads(count); });
  module.def("_join", [](py::object self, py::function all_gather) {
    Solver& solver = self.cast<Solver&>();
    solver.add_callback(KeepNew<PythonReplicas>(self, solver.net().get(),
                                                Keep(self, all_gather)));
  });
  module.def("_run_tool", &RunCaffeTool);
  BindNccl(module);
}

}  // namespace pycaffe
