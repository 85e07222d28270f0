"""Time each command, with its peak memory, on generated images.

python benchmarks/workflows.py commands 1000 100000
python benchmarks/workflows.py retrieval 1 10
python benchmarks/workflows.py embed
python benchmarks/workflows.py features 1000 100000
python benchmarks/workflows.py search
"""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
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
    "calibrate other data",
    "verify other images/set0-0/0.jpg images/set0-0/1.jpg",
    "enrol other gallery data",
    "predict other data --gallery gallery",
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


def cpu_seconds(action: Callable[[], object]) -> float:
    began = time.process_time()
    action()
    return time.process_time() - began


@main.command()
@click.argument("sizes", type=click.IntRange(1000), nargs=-1, required=True)
def features(sizes: tuple[int, ...]) -> None:
    """The CPU time of the calls that take ready features, of 128 values."""
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            for name, call in calls_on_features(size, Path(folder)).items():
                print(f"{size:>9,}  {name:44}{cpu_seconds(call):8.3f} s", flush=True)


def calls_on_features(size: int, folder: Path) -> dict[str, Callable[[], object]]:
    random, labels = np.random.default_rng(0), np.arange(size) // IMAGES_PER_CLASS
    rows = random.standard_normal((labels[-1] + 1, 128), np.float32)[labels]
    rows += random.standard_normal(rows.shape, np.float32) * np.linspace(0.5, 3, 128)
    whole, first = (rows, labels), (rows[:1000], labels[:1000])
    gallery, score, run = (
        centerloss.Gallery(),
        centerloss.evaluate_features,
        folder / "w",
    )
    return {
        "evaluate_features, every pair": lambda: score(*whole),
        "evaluate_features, 1,000 queries": lambda: score(*first, gallery=whole),
        "enrol_features, a class for each row": lambda: gallery.enrol_features(
            rows, np.arange(size)
        ),
        "search, 1,000 queries": lambda: gallery.search(first[0], 5, far=1),
        "whiten": lambda: centerloss.whiten(None, whole, run),
        "calibrate, keep=0.95": lambda: centerloss.calibrate(
            run, (rows + 0.01, labels), keep=0.95
        ),
        "pickle a model and load it": lambda: pickle.loads(
            pickle.dumps(centerloss.Model(run))
        ),
    }


@main.command()
@click.option("--rows", default=1_000_000, show_default=True)
def search(rows: int) -> None:
    """Set a gallery's search beside Faiss's flat index. Faiss must be installed."""
    import faiss

    # By default it leaves batches of this size to a loop that is far slower than BLAS.
    faiss.cvar.distance_compute_blas_threshold = 8 * 256
    random = np.random.default_rng(0)
    vectors = random.standard_normal((rows, 256), np.float32)
    gallery, index = centerloss.Gallery(), faiss.IndexFlatIP(256)
    gallery.enrol_features(vectors, np.arange(rows))
    faiss.normalize_L2(vectors)
    index.add(vectors)
    for count, top in ((1, 1), (256, 1), (256, 10)):
        queries = random.standard_normal((count, 256), np.float32)
        ours = partial(gallery.search, queries, top, far=1)
        theirs = partial(index.search, queries, top)
        assert [int(found[0].name) for found in ours()] == theirs()[1][:, 0].tolist()
        times = np.min([[*map(cpu_seconds, (ours, theirs))] for _ in range(5)], axis=0)
        print(
            f"{count:3} queries, top {top:2}: {times[0]:.3f} s of CPU time, Faiss "
            f"{times[1]:.3f} s ({times[1] / times[0]:.2f}x)"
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
