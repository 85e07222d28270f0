"""Time each command, with its peak memory, on generated images.

python benchmarks/workflows.py commands 1000 100000
python benchmarks/workflows.py retrieval 1 10
python benchmarks/workflows.py embed
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image

import centerloss
from centerloss.metrics.arrays import blocks
from centerloss.metrics.retrieval import Part, retrieve

IMAGES_PER_CLASS = 20
COMMANDS = (
    "train data run --steps 50",
    "evaluate run data",
    "evaluate other data",
    "evaluate other queries --gallery data",
    "suspects run data",
    "embed run images",
    "predict run images",
    "calibrate other data --far 0.01",
    "verify other images/set0-0/0.jpg images/set0-0/1.jpg",
    "enrol other gallery data",
    "predict other data --gallery gallery --far 0.1",
    "export run export",
    "import export/deploy.prototxt export/model.caffemodel copy --feature feature "
    "--mean 0 --scale 1",
)


def write_images(root: Path, count: int, side: int, seed: int = 0) -> Path:
    """Class folders of grey JPEG files. Each seed has classes of its own."""
    random = np.random.default_rng(seed)
    for label in range(count // IMAGES_PER_CLASS):
        folder = root / f"set{seed}-{label}"
        folder.mkdir(parents=True)
        shape = random.uniform(0, 255, (8, 8))
        for index in range(IMAGES_PER_CLASS):
            pixels = (shape + random.normal(0, 40, (8, 8))).clip(0, 255)
            picture = Image.fromarray(pixels.astype(np.uint8)).resize((side, side))
            picture.save(folder / f"{index}.jpg")
    return root


def run(arguments: str, folder: Path) -> str:
    """Run a command, and give its wall time and its peak of private memory."""
    command = [sys.executable, "-m", "centerloss", *arguments.split()]
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None:
            # Not the resident size, which counts the LMDB's pages in the file cache.
            status = Path(f"/proc/{process.pid}/status").read_text().split()
            if "RssAnon:" in status:
                peak = max(peak, int(status[status.index("RssAnon:") + 1]))
            time.sleep(0.02)
        if process.returncode:
            sys.exit(f"{arguments}: {process.communicate()[1].decode()}")
    return f"{time.perf_counter() - began:7.1f} s {peak / 1024:6.0f} MB"


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


@click.group(help=__doc__)
def main() -> None:
    print(f"{len(os.sched_getaffinity(0))} cores")


@main.command()
@click.argument("sizes", type=click.IntRange(1000), nargs=-1, required=True)
def commands(sizes: tuple[int, ...]) -> None:
    """`run` is trained on the images, and `other` on other classes."""
    for size in sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_images(folder / "images", size, 64)
            write_images(folder / "queries", 1000, 64)
            write_images(folder / "few", 200, 64, seed=1)
            run("convert images data --size 28", folder)
            run("convert few few-data --size 28", folder)
            run("train few-data other --steps 50", folder)
            for arguments in COMMANDS:
                print(
                    f"{size:>9,}  {arguments:52.52}{run(arguments, folder)}", flush=True
                )


@main.command()
@click.argument("times", type=click.IntRange(1), nargs=-1, required=True)
@click.option("--width", default=512, show_default=True, help="Of a feature.")
def retrieval(times: tuple[int, ...], width: int) -> None:
    """Score generated features of TIMES the size of Market-1501."""
    random = np.random.default_rng(0)
    for factor in times:
        centers = random.standard_normal((750 * factor, width), np.float32)
        parts = []
        for count in (3368 * factor, 15913 * factor):
            labels = random.integers(len(centers), size=count)
            features = random.standard_normal((count, width), np.float32)
            features *= 0.45 * width**0.25  # About as hard at any width.
            for rows in blocks(count):
                features[rows] += centers[labels[rows]]
            parts.append(Part(features, labels, random.integers(6, size=count)))
        tracemalloc.start()
        began = time.perf_counter()
        mean_precision = retrieve(*parts).summary()["map"]
        elapsed, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"{len(parts[0].labels):,} against {len(parts[1].labels):,}: {elapsed:.1f} "
            f"s, {peak / 2**20:.0f} MB besides the features (mAP {mean_precision:.0%})"
        )


@main.command()
def embed() -> None:
    """Set `Model.embed` beside ONNX Runtime on the same model's export."""
    for backbone, side in (("convnet", 28), ("resnet18", 112), ("resnet50", 112)):
        with tempfile.TemporaryDirectory() as name:
            shape = 32, side, side, 3
            images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
            centerloss.convert((images, np.arange(32) % 2), Path(name, "data"))
            settings: Any = {"backbone": backbone, "weights": "none", "batch_size": 8}
            model = centerloss.train(
                Path(name, "data"), Path(name, "run"), steps=2, rate=1e-4, **settings
            )
            model.export(Path(name, "export"))
            for count in (1, 32):
                ours, theirs = race(model, Path(name, "export"), images[:count])
                print(
                    f"{backbone} at {side} px, {count:2} at a time: {ours * 1e3:.3g} "
                    f"ms, ONNX Runtime {theirs * 1e3:.3g} ms ({theirs / ours:.2f}x)",
                    flush=True,
                )


def race(
    model: centerloss.Model, export: Path, images: NDArray[np.uint8]
) -> list[float]:
    """The median seconds of a call. The two take turns, and must agree."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(export / "model.onnx", options)
    inputs = {session.get_inputs()[0].name: images}
    calls = (lambda: model.embed(images), lambda: session.run(["feature"], inputs)[0])
    ours, theirs = (call() for call in calls)
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
    times: list[list[float]] = [[], []]
    for _ in range(3):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(0.1)  # The other's threads are still spinning.
            end = time.perf_counter() + 0.3
            while time.perf_counter() < end:
                taken.append(seconds(call))
    return list(map(statistics.median, times))


if __name__ == "__main__":
    main()
