"""Time the Batch layer alone, and what augmentation adds to the default net's step."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
from training_step_nets import build

import caffe
from caffe import layers as L
from caffe import params as P

CLASSES, ROWS = 964, 128
SHAPES = [(1, 28, 28), (1, 120, 120), (3, 112, 112), (3, 256, 128)]
CHANGES = {
    "none": [],
    "mirror, crop, erase": [P.Batch.MIRROR, P.Batch.CROP, P.Batch.ERASE],
    "affine": [P.Batch.AFFINE],
    "all five": list(range(5)),
}


def write_records(path: Path, shape: tuple[int, ...]) -> Path:
    random = np.random.default_rng(0)
    with lmdb.open(str(path), 1 << 32) as db, db.begin(write=True) as records:
        for i in range(2 * CLASSES):
            image = random.integers(256, size=shape, dtype=np.uint8)
            datum = caffe.io.array_to_datum(image, i % CLASSES)
            records.put(b"%08d" % i, datum.SerializeToString())
    return path


def batches(source: Path, augment: list[int]) -> Any:
    net = caffe.NetSpec()
    settings = {"batch_size": ROWS, "mean_value": 128, "scale": 0.01, "threads": 1}
    net.data, net.label = L.Batch(
        source=str(source), augment=augment, ntop=2, **settings
    )
    return net.to_proto()


def stepper(net: Any, folder: Path) -> Callable[[int], None]:
    path = folder / "solver.prototxt"
    settings = 'base_lr: 0.001 momentum: 0.9 lr_policy: "fixed"'
    path.write_text(f"{settings} net_param {{ {net} }}")
    solver = caffe.get_solver(path)
    solver.net.share_memory()
    return solver.step


def seconds(steppers: list[Callable[[int], None]], steps: int) -> list[float]:
    """The median step of each, taking turns so that the machine's drift is shared."""

    def once(step: Callable[[int], None]) -> float:
        step(3)  # Uses up what was fetched ahead during the others' turns.
        start = time.perf_counter()
        step(steps)
        return (time.perf_counter() - start) / steps

    rounds = [[once(step) for step in steppers] for _ in range(7)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main(folder: Path) -> None:
    caffe.log_to_file(os.devnull)
    sources = {shape: write_records(folder / str(shape), shape) for shape in SHAPES}
    print(f"| Images a second, one thread | {' | '.join(CHANGES)} |")
    print("|---" + "|--:" * len(CHANGES) + "|")
    for shape, source in sources.items():
        nets = [stepper(batches(source, a), folder) for a in CHANGES.values()]
        times = seconds(nets, max(5, 100_000 // int(np.prod(shape))))
        cells = " | ".join(f"{round(ROWS / t, -2):,.0f}" for t in times)
        print(f"| {' x '.join(map(str, shape))} | {cells} |", flush=True)

    nets = []
    for augment in CHANGES.values():
        net = build("convnet", (ROWS, *SHAPES[0]), CLASSES)
        net.layer[0].CopyFrom(batches(sources[SHAPES[0]], augment).layer[0])
        nets.append(stepper(net, folder))
    cells = " | ".join(f"{1000 * t:.2f}" for t in seconds(nets, 15))
    print(f"| `convnet` on the first, ms a step | {cells} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
