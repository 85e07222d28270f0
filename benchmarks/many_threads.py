"""Estimate how a net scales to more threads than this machine has cores.

The estimate is the serial time, plus the longest thread's CPU time in each parallel
region, plus 2 microseconds for each barrier. It leaves out the memory bandwidth that
real cores share, so a real machine will do worse.
"""

import argparse
import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import training_step_nets as nets
from training_step import SOLVER, CaffeSolver, batch

import caffe
from centerloss.nets.loading import make_net

BARRIER = 2e-6


def work_of(proto: Any, one_image: bool) -> Callable[[], object]:
    """A training step, or the backbone's forward pass on one image."""
    if one_image:
        alone = type(proto)(layer=proto.layer[:-3])
        alone.layer[0].input_param.shape[0].dim[0] = 1
        net = make_net(alone)
        net.share_memory()
        return lambda: net._forward(0, len(alone.layer) - 1)
    solver = CaffeSolver(proto, SOLVER)
    solver.net.share_memory()
    solver.feed(*batch(proto))
    return solver.step


def estimate(work: Callable[[], object], rounds: int) -> tuple[float, float]:
    """The seconds of the best round, and the part of them that is serial."""
    work()
    totals = np.zeros((rounds + 1, 3))
    for row in totals:
        work()
        ctypes.CDLL(None).ReadTotals(ctypes.c_void_p(row.ctypes.data))
    return min((s + p + BARRIER * n, s) for s, p, n in np.diff(totals, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="+", help="as training_step.py's, or prototxts")
    parser.add_argument("--shape", type=int, nargs=4, default=[32, 3, 112, 112])
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    options = parser.parse_args()
    timer = str(Path(os.environ["CAFFE_BUILD"], "libmany_threads.so").resolve())
    if os.environ.get("LD_PRELOAD") != timer:
        settings = {"LD_PRELOAD": timer, "OMP_WAIT_POLICY": "passive"}
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)
    caffe.log_to_file(os.devnull)
    print("| Net | Work | Threads | Estimate, ms | Serial, ms | Against one thread |")
    print("|---|---|--:|--:|--:|--:|")
    for name in options.nets:
        known = nets.NETS.get(name)
        proto = known() if known else nets.read(Path(name), options.shape)
        for title, rounds in ("A step", 2), ("One image", 20):
            work, alone = work_of(proto, title == "One image"), 0.0
            for threads in 1, *options.threads:
                with threadpoolctl.threadpool_limits(threads, "openmp"):
                    seconds, serial = estimate(work, rounds)
                alone = alone or seconds
                print(
                    f"| {Path(name).stem} | {title} | {threads} | {1e3 * seconds:.2f} "
                    f"| {1e3 * serial:.2f} | {alone / seconds:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
