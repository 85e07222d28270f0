"""Time each command, with its peak memory, on generated images.

    python benchmarks/workflows.py commands 1000 100000
    python benchmarks/workflows.py retrieval 1 10
    python benchmarks/workflows.py embed

`embed` sets `Model.embed` beside the bare forward pass of the same net.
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

import click
import numpy as np
from PIL import Image

import centerloss
from centerloss.metrics.arrays import blocks
from centerloss.metrics.retrieval import Part, retrieve

IMAGES_PER_CLASS = 20
COMMANDS = (
    "convert images data --size 28",
    "train data run --steps 50",
    "evaluate run data",
    "evaluate other data",
    "evaluate other data --gallery data",
    "suspects run data",
    "embed run images",
    "predict run images",
    "calibrate other data --far 0.01",
    "verify other images/set0-0/0.jpg images/set0-0/1.jpg",
    "enrol other gallery data",
    "predict other data --gallery gallery --far 0.1",
    "export run export",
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
            write_images(folder / "few", 200, 64, seed=1)
            run("convert few few-data --size 28", folder)
            run("train few-data other --steps 50", folder)
            for arguments in COMMANDS:
                print(f"{size:>9,}  {arguments:62}{run(arguments, folder)}", flush=True)


@main.command()
@click.argument("times", type=click.IntRange(1), nargs=-1, required=True)
@click.option("--width", default=2048, show_default=True, help="Of a feature.")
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
    for backbone, side, count in (
        ("convnet", 28, 5120),
        ("convnet", 112, 640),
        ("resnet50", 120, 280),
    ):
        with tempfile.TemporaryDirectory() as name:
            images = write_images(Path(name, "images"), count, side)
            data = centerloss.convert(images, Path(name, "data"))["all"]
            model = centerloss.train(
                data,
                Path(name, "run"),
                backbone=backbone,
                weights="none",
                steps=1,
                batch_size=4,
            )
            print(
                f"{backbone} at {side} px: {embed_ratios(model, data, images)}",
                flush=True,
            )


def embed_ratios(
    model: centerloss.Model, data: centerloss.Dataset, images: Path
) -> str:
    rows = len(next(model.outputs(data.source())).features)

    def bare() -> None:
        model.net.blobs["data"].reshape(rows, *data.format.shape)
        for _ in range(len(data) // rows):
            model.net.forward(end="feature")

    rounds = [
        (
            seconds(bare) / (len(data) // rows * rows),
            seconds(lambda: model.embed(data)) / len(data),
            seconds(lambda: model.embed(images)) / len(data),
        )
        for _ in range(5)
    ]
    forward, stored, files = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"forward {forward * 1e3:.3f} ms an image; embed takes {stored / forward:.2f} "
        f"times that from a data set, {files / forward:.2f} from JPEG files"
    )


if __name__ == "__main__":
    main()
