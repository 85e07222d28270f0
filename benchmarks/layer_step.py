"""Time one solver step of CenterLoss beside PyTorch: `make benchmark`."""

import argparse
import ctypes
import itertools
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from layer_methods import (
    Batch,
    Caffe,
    Case,
    Copy,
    Method,
    Torch,
    TorchGraph,
    dense_step,
    gather_step,
)

SHAPES = [
    Case(128, 2, 10),
    Case(32, 2048, 3755),
    Case(256, 512, 10572),
    Case(512, 512, 85742),
    Case(1024, 512, 1_000_000),
    Case(65536, 256, 150),
    Case(65536, 512, 100_000),
    Case(200, 333, 7001),
    Case(4099, 67, 50_000),
    Case(256, 512, 10572, "double"),
    Case(1024, 512, 10572, "90% one class"),
    Case(65536, 64, 21, "NCHW"),
]
SWEEP = [Case(256, 512, classes) for classes in (1000, 10**4, 10**5, 10**6)]
LARGEST_DENSE_MATRIX = 30_000_000
ROUNDS = 9
# Page faults make PyTorch up to nine times slower unless glibc keeps freed memory.
# Its large tensors also get huge pages, as Caffe's blobs do.
MEMORY_SETTINGS = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_TOP_PAD_": "268435456",
}
Figures = dict[str, dict[str, float]]


def make_batches(case: Case, device: str) -> list[Batch]:
    """Enough different labels that a large table's rows do not stay in cache."""
    large = case.rows > 10_000
    features = [
        torch.randn(case.shape, dtype=case.dtype, device=device)
        for _ in range(2 if large else 4)
    ]
    batches = []
    for x in itertools.islice(itertools.cycle(features), 4 if large else 512):
        labels = torch.randint(case.classes, (case.rows,), device=device)
        if case.variant == "90% one class":
            labels[torch.rand(case.rows) < 0.9] = 0
        batches.append(Batch(x, labels, labels.to(case.dtype)))
    return batches


def makers(
    case: Case, device: str, batches: list[Batch], library: Path
) -> dict[str, Callable[[], Method]]:
    torch.compiler.reset()
    compiled = torch.compile(gather_step, dynamic=False)
    Torch(case, device, compiled).step(batches[0])  # Compiling is not measured.
    methods: dict[str, Callable[[], Method]] = {
        "ours": lambda: Caffe(case, device, library),
        "eager": lambda: Torch(case, device, gather_step),
        "compiled": lambda: Torch(case, device, compiled),
        "copy": lambda: Copy(case, device),
    }
    if device == "cuda":
        methods["graph"] = lambda: TorchGraph(case, [b.features for b in batches[:4]])
    if case.rows * case.classes <= LARGEST_DENSE_MATRIX and len(case.shape) == 2:
        methods["dense"] = lambda: Torch(case, device, dense_step)
    return methods


def used_megabytes(device: str, *, reset: bool) -> float:
    """The peak since the last reset, as the system counts it."""
    if device == "cuda":
        if reset:
            torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 1e6
    if reset:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def check_agreement(methods: dict[str, Method]) -> None:
    expected = methods["eager"].outputs()
    for name, method in methods.items():
        for found, wanted in zip(method.outputs(), expected, strict=name != "copy"):
            # In slices: a whole table's temporaries would double the memory.
            pairs = (t.flatten().cpu().split(1 << 24) for t in (found, wanted))
            scale = float(wanted.max())
            for a, b in zip(*pairs, strict=True):
                if not float((a - b).abs_().max()) <= 1e-3 * scale:
                    sys.exit(f"{name} disagrees with eager PyTorch")


def measure(case: Case, device: str, library: Path) -> Figures:
    torch.manual_seed(0)
    Caffe(SHAPES[0], device, library)  # Loading is not measured.
    batches = make_batches(case, device)
    methods, figures = {}, {}
    for name, make in makers(case, device, batches, library).items():
        before = used_megabytes(device, reset=True)
        methods[name] = make()
        for batch in batches[:3]:
            methods[name].step(batch)
        figures[name] = {"megabytes": used_megabytes(device, reset=False) - before}
    check_agreement(methods)

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    streams = {name: itertools.cycle(batches) for name in methods}

    def seconds(name: str, steps: int) -> float:
        step = methods[name].step
        wait()
        start = time.perf_counter()
        for batch in itertools.islice(streams[name], steps):
            step(batch)
        wait()
        return (time.perf_counter() - start) / steps

    steps = {name: max(1, int(0.04 / seconds(name, 2))) for name in methods}
    # Taking turns spreads the machine's drift over all methods.
    rounds = [{n: seconds(n, steps[n]) * 1e6 for n in methods} for _ in range(ROUNDS)]
    for name in methods:
        low, median, high = statistics.quantiles(r[name] for r in rounds)
        figures[name] |= {"microseconds": median, "spread": high - low}
    return figures


def table_row(case: Case, figures: Figures, columns: list[str]) -> str:
    times = {name: figure["microseconds"] for name, figure in figures.items()}
    cells = [f"{times[name]:,.1f}" if name in times else "" for name in columns]
    cells.append(f"{min(times['eager'], times['compiled']) / times['ours']:.1f}")
    cells += [f"{figures[name]['megabytes']:,.0f}" for name in ("ours", "eager")]
    return f"| {case} | {' | '.join(cells)} |"


def plot_sweep(results: dict[str, Figures], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for name in results[str(SWEEP[0])]:
        cases = [case for case in SWEEP if name in results[str(case)]]
        times = [results[str(case)][name]["microseconds"] for case in cases]
        axes.loglog([case.classes for case in cases], times, "o-", label=name)
    axes.set(xlabel="classes", ylabel="microseconds a step")
    axes.set_title("One step of center loss, 256 rows of 512 features")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="the built liblayer_step.so")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--only", default="", help="a pattern for the shapes to run")
    parser.add_argument("--out", type=Path, default=Path("build/layer_step"))
    args = parser.parse_args()
    if not MEMORY_SETTINGS.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | MEMORY_SETTINGS)

    device = "cuda" if args.gpu else "cpu"
    columns = ["ours", "eager", "compiled", *["graph"] * args.gpu, "dense", "copy"]
    where = torch.cuda.get_device_name() if args.gpu else "CPU"
    print(f"{where}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    print(f"| N, D, C | {' | '.join(columns)} | speed-up | ours, MB | eager, MB |")
    print("|---" * (len(columns) + 4) + "|")
    results = {}
    # A process for each shape: what an earlier one frees can break a graph's capture.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for case in SHAPES + SWEEP:
            if re.search(args.only, str(case)):
                job = pool.submit(measure, case, device, args.library.resolve())
                results[str(case)] = job.result()
                print(table_row(case, results[str(case)], columns), flush=True)

    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{device}.json").write_text(json.dumps(results, indent=1))
    if all(str(case) in results for case in SWEEP):
        plot_sweep(results, args.out / f"{device}.png")


if __name__ == "__main__":
    main()
