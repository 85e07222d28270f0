#include "caffe/solver/launcher.hpp"

#include <cstdlib>

namespace caffe {

static Launcher* current_launcher = nullptr;

Launcher* Launcher::Get() {
  REFUSE_IF(!current_launcher && LaunchedRanks() > 1)
      << "This binary has no MPI, and would train " << LaunchedRanks()
      << " separate copies onto one snapshot. Use the `caffe` command that "
      << "`pip install \".[mpi]\"` installs.";
  return current_launcher;
}

void Launcher::Set(Launcher* launcher) { current_launcher = launcher; }

int LaunchedRanks() {
  // Open MPI's mpirun, MPICH's, and Slurm's srun.
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* size = std::getenv(name)) return std::atoi(size);
  }
  // torchrun's copies are no MPI job, so they will be refused. WORLD_SIZE alone
  // says nothing: some clusters set it for all that runs in a container.
  const char* size = std::getenv("WORLD_SIZE");
  return size && std::getenv("TORCHELASTIC_RUN_ID") ? std::atoi(size) : 1;
}

}  // namespace caffe
