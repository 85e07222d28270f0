"""Time a whole solver step in Caffe beside the same net in PyTorch's best forms.

Each contender has a process of its own, so that its memory can be measured. They
start from the same weights, must agree on the first losses, and then take turns.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import training_step_nets as nets
from numpy.typing import NDArray

import caffe
from caffe.proto import caffe_pb2
from centerloss.nets.filling import fill
from centerloss.nets.loading import as_file

Weights = dict[str, list[NDArray[Any]]]

SOLVER = caffe_pb2.SolverParameter(
    base_lr=1e-4, lr_policy="fixed", momentum=0.9, weight_decay=5e-4, random_seed=1
)
# PyTorch allocates on every step, and loses much time to page faults unless glibc
# keeps freed memory.
TORCH_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "GOMP_SPINCOUNT": "300000",  # OpenMP's default, which importing caffe changes.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# It needs the least memory if glibc gives back each tensor's at once.
LEAN_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536"}


@dataclass(frozen=True)
class Contender:
    name: str
    engine: str = ""  # CAFFE_ENGINE, or none for PyTorch.
    shares_memory: bool = True
    channels_last: bool = True
    compiled: bool = False
    graphed: bool = False
    lean: bool = False
    bfloat: bool = False


def contenders(options: argparse.Namespace) -> list[Contender]:
    ours = [Contender("Ours", "DEFAULT")]
    ours += [Contender("Ours, CUDA graphs", "GRAPH")] * options.gpu
    theirs = [Contender("PyTorch, channels last")]
    theirs += [Contender("PyTorch, compiled", compiled=True)] * options.compile
    theirs += [Contender("PyTorch, CUDA graph", graphed=True)] * options.gpu
    theirs += [Contender("PyTorch, lean", lean=True)] * (not options.gpu)
    found = [*ours, *theirs, Contender("PyTorch", channels_last=False)]
    if options.all:
        found.append(Contender("Ours, every blob kept", "DEFAULT", False))
        found += [Contender("Ours, on oneDNN", "ONEDNN")] * (not options.gpu)
        found.append(Contender("Caffe's own layers", "CAFFE"))
    if options.gpu or caffe._caffe.has_bfloat16():
        found += [
            replace(one, name=f"{one.name}, bfloat16", bfloat=True)
            for one in ours + theirs
        ]
    return found


def milliseconds(call: Callable[[], object], seconds: float = 0.3) -> float:
    time.sleep(0.05)  # The last contender's threads spin for a while.
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls * 1000


class CaffeSolver:
    def __init__(self, net: Any, solver: Any, gpu: bool = False) -> None:
        caffe.set_mode_gpu() if gpu else caffe.set_mode_cpu()
        mode = solver.GPU if gpu else solver.CPU
        message = caffe_pb2.SolverParameter(net_param=net, solver_mode=mode)
        message.MergeFrom(solver)
        with as_file(message) as path:
            self.solver = caffe.get_solver(path)
        self.net = self.solver.net
        self.losses = {k: w for k, w in self.net.blob_loss_weights.items() if w}

    def weights(self) -> Weights:
        return {k: [b.read().copy() for b in v] for k, v in self.net.params.items()}

    def feed(self, images: NDArray[Any], labels: NDArray[Any]) -> None:
        self.net.blobs["data"].data[...] = images
        self.net.blobs["label"].data[...] = labels

    def step(self) -> float:
        self.solver.step(1)
        return sum(w * self.net.blobs[k].read().item() for k, w in self.losses.items())


def batch(net: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    shape = tuple(net.layer[0].input_param.shape[0].dim)
    classes = [layer.inner_product_param.num_output for layer in net.layer]
    random = np.random.default_rng(0)
    labels = random.integers(next(filter(None, reversed(classes))), size=shape[0])
    return random.standard_normal(shape, dtype=np.float32), labels


def _status_mb(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        / 1024
    )


class Worker:
    """The state of one contender's process."""

    solver: Any
    idle_mb: float
    gpu: bool

    @classmethod
    def load(cls, who: Contender, gpu: bool) -> None:
        caffe.log_to_file(os.devnull)
        if not who.engine:
            # The optimizer imports _dynamo, which should not count as the net's memory.
            import torch._dynamo

            torch.backends.cudnn.benchmark = True
        cls.gpu = gpu
        cls.idle_mb = cls.used_mb("VmRSS")

    @classmethod
    def start(
        cls, who: Contender, text: bytes, weights: Weights, backbone: Path | None
    ) -> None:
        net = caffe_pb2.NetParameter.FromString(text)
        solver = caffe_pb2.SolverParameter(
            precision=["FLOAT32", "BFLOAT16"][who.bfloat]
        )
        solver.MergeFrom(SOLVER)
        if who.engine:
            cls.solver = CaffeSolver(net, solver, cls.gpu)
            for name, blobs in weights.items():
                fill(cls.solver.net.params[name], blobs)
            if who.shares_memory:
                cls.solver.net.share_memory()
        else:
            from training_step_torch import TorchSolver

            device = "cuda" if cls.gpu else "cpu"
            cls.solver = TorchSolver(
                net,
                solver,
                weights,
                device,
                who.channels_last,
                who.compiled,
                who.graphed,
                backbone,
            )
        cls.solver.feed(*batch(net))

    @classmethod
    def used_mb(cls, field: str) -> float:
        """Of this process, or of the whole card: neither side frees any there."""
        if not cls.gpu:
            return _status_mb(field)
        query = "nvidia-smi -i 0 --query-gpu=memory.used --format=csv,noheader,nounits"
        return float(subprocess.check_output(query.split()))

    @classmethod
    def warm_up(cls) -> tuple[list[float], float]:
        """The first losses, and the memory that the net and its steps took."""
        # The weights that were sent are no part of it.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        losses = [cls.solver.step() for _ in range(3)]
        return losses, cls.used_mb("VmHWM") - cls.idle_mb

    @classmethod
    def time(cls) -> float:
        """Reading the loss makes a GPU finish each step."""
        return milliseconds(cls.solver.step)


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.callback(spinner.wait)
            stack.callback(spinner.kill)
        time.sleep(0.2)
        yield


def measure(
    net: Any,
    options: argparse.Namespace,
    start: Weights | None = None,
    backbone: Path | None = None,
) -> dict[str, Any]:
    """An imported net comes with its weights, `start`, and its saved PyTorch module."""
    # The solver's seed gives each Caffe process these same weights.
    weights = CaffeSolver(net, SOLVER).weights()
    if backbone:
        weights = {x.name: weights[x.name] for x in net.layer[-3:] if x.name in weights}
    results: dict[str, Any] = {}
    with ExitStack() as stack:
        pools = {}
        for who in contenders(options):
            pool = pools[who.name] = stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            given = (start or {}) if who.engine else weights
            ours = {"CAFFE_ENGINE": who.engine}
            theirs = LEAN_ENVIRONMENT if who.lean else TORCH_ENVIRONMENT
            with patch.dict(os.environ, ours if who.engine else theirs):
                pool.submit(Worker.load, who, options.gpu).result()
            pool.submit(
                Worker.start, who, net.SerializeToString(), given, backbone
            ).result()
            losses, memory = pool.submit(Worker.warm_up).result()
            results[who.name] = {
                "losses": losses,
                "memory_mb": memory,
                "ms": [],
                "busy_ms": [],
            }
            expected = results["Ours"]["losses"]
            # An untrained deep net magnifies bfloat16's rounding from step to step.
            steps, gap = (1, 0.03) if who.bfloat else (3, 0.01)
            if backbone:  # Its weights are on other scales, so its updates differ.
                steps = 1
            if not np.allclose(losses[:steps], expected[:steps], rtol=gap):
                sys.exit(f"{who.name} has the losses {losses}, not {expected}")
        for _ in range(options.rounds):
            for name, pool in pools.items():
                results[name]["ms"].append(pool.submit(Worker.time).result())
                if options.busy:
                    with busy_processes(options.busy):
                        results[name]["busy_ms"].append(
                            pool.submit(Worker.time).result()
                        )
    return results


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """With the options that choose the contenders and the turns."""
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument(
        "--all",
        action="store_true",
        help="also with every blob kept, on oneDNN's convolutions, and with no engine",
    )
    parser.add_argument(
        "--compile", action="store_true", help="also torch.compile, in minutes a net"
    )
    parser.add_argument(
        "--busy", type=int, default=0, metavar="N", help="also beside N busy processes"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write every timing here")
    options = parser.parse_args()
    if options.gpu and not caffe.gpu_count():
        parser.error("--gpu needs a GPU build of Caffe and a card")
    caffe.log_to_file(os.devnull)
    return options


def report(run: Callable[[str], dict[str, Any]], options: argparse.Namespace) -> None:
    print(
        "| Net | Contender | Step, ms | Range | Against ours | Peak memory, MB |"
        + " Busy, ms |" * bool(options.busy)
    )
    print("|---|---|--:|--:|--:|--:|" + "--:|" * bool(options.busy))
    timings = {}
    for net in options.nets:
        results = timings[net] = run(net)
        ours = statistics.median(results["Ours"]["ms"])
        for name, result in results.items():
            times = result["ms"]
            median = statistics.median(times)
            busy = (
                result["busy_ms"] and f" {statistics.median(result['busy_ms']):.1f} |"
            )
            print(
                f"| {Path(net).stem} | {name} | {median:.1f} "
                f"| {min(times):.1f}-{max(times):.1f} | {median / ours:.2f} "
                f"| {result['memory_mb']:.0f} |{busy or ''}",
                flush=True,
            )
    if options.json:
        options.json.write_text(json.dumps(timings, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "nets",
        nargs="*",
        default=[name for name in nets.NETS if name != "resnet50-256"],
        help=f"any of {', '.join(nets.NETS)} (default: all but the last, which is "
        "for a GPU), or a prototxt file",
    )
    parser.add_argument(
        "--shape", type=int, nargs=4, metavar=tuple("NCHW"), help="a file's batch"
    )
    options = parse(parser)
    for name in set(options.nets) - set(nets.NETS):
        if not (options.shape and Path(name).is_file()):
            parser.error(f"{name} is neither a known net nor a file with --shape")

    def run(net: str) -> dict[str, Any]:
        known = nets.NETS.get(net)
        return measure(
            known() if known else nets.read(Path(net), options.shape), options
        )

    report(run, options)


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(f"error: {error}")
