"""What MPI ranks exchange and gain: `mpirun -n 2 python benchmarks/ranks.py`."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from training_step_nets import NETS

import caffe
from caffe import layers as L

ROWS, DIM = 256, 512


class CountingComm(MPI.Intracomm):
    """Counts the bytes of the stages that this rank sends."""

    sent = 0

    def allgather(self, sendobj: Any) -> list[Any]:
        if isinstance(sendobj, bytes):
            self.sent += len(sendobj)
        return super().allgather(sendobj)


def make_solver(world: caffe.mpi.World, net: Any, classes: int) -> caffe.SGDSolver:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "solver.prototxt")
        settings = 'base_lr: 0.001 momentum: 0.9 lr_policy: "fixed"'
        path.write_text(f"{settings} net_param {{ {net} }}")
        solver = world.solver(path)
    random = np.random.default_rng(world.rank)
    data, label = solver.net.blobs["data"], solver.net.blobs["label"]
    data.data[...] = random.normal(size=data.shape)
    label.data[...] = random.integers(classes, size=label.shape)
    return solver


def with_inputs(*shape: int) -> Any:
    net = caffe.NetSpec()
    net.data, net.label = L.Input(shape=[{"dim": shape}, {"dim": shape[0]}], ntop=2)
    return net


def images_per_second(world: caffe.mpi.World) -> float:
    solver = make_solver(world, NETS["lenet++"](), 10)
    solver.net.share_memory()
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        solver.step(1)
        seconds.append(time.perf_counter() - start)
    return 128 * world.size / statistics.median(seconds)


def main() -> None:
    caffe.log_to_file(os.devnull)
    comm = CountingComm(MPI.COMM_WORLD)
    world = caffe.mpi.World(comm)
    caffe._caffe._set_threads(1)
    alone = world.broadcast(0 if world.rank else images_per_second(caffe.mpi.World()))
    together = images_per_second(world)
    lines = [
        f"LeNet++, images a second: {alone:,.0f} on one rank, "
        f"{together:,.0f} on {world.size} ({together / alone:.2f} times)"
    ]
    for classes in (1000, 1_000_000):
        net = with_inputs(ROWS, DIM)
        net.loss = L.CenterLoss(net.data, net.label, num_output=classes)
        comm.sent = 0
        make_solver(world, net.to_proto(), classes).step(1)
        lines.append(f"{classes:,} classes: a rank sends {comm.sent:,} bytes a step")
    if world.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
