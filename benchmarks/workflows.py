"""Time each command, with its peak memory, on generated images.

    python benchmarks/workflows.py commands 1000 10000 100000
    python benchmarks/workflows.py embed

`embed` sets `Model.embed` beside the bare forward pass of the same net.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from PIL import Image

import centerloss

IMAGES_PER_CLASS = 20
DISTINCT_CLASSES = 50


def write_images(root: Path, count: int, side: int, suffix: str) -> Path:
    """Grey class folders. Past the first classes, the files are hard links."""
    random = np.random.default_rng(0)
    for label in range(count // IMAGES_PER_CLASS):
        (root / str(label)).mkdir(parents=True)
        shape = random.uniform(0, 255, (8, 8))
        for index in range(IMAGES_PER_CLASS):
            name = f"{index}{suffix}"
            if label < DISTINCT_CLASSES:
                pixels = (shape + random.normal(0, 40, (8, 8))).clip(0, 255)
                picture = Image.fromarray(pixels.astype(np.uint8)).resize((side, side))
                picture.save(root / str(label) / name)
            else:
                original = root / str(label % DISTINCT_CLASSES) / name
                (root / str(label) / name).hardlink_to(original)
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
@click.argument("sizes", type=click.IntRange(40), nargs=-1, required=True)
def commands(sizes: tuple[int, ...]) -> None:
    for size in sizes:
        with tempfile.TemporaryDirectory() as name:
            write_images(Path(name, "images"), size, 64, ".jpg")
            for arguments in (
                "convert images data --size 28",
                "train data run --steps 50",
                "evaluate run data",
                "evaluate run data --new-classes",
                "embed run images",
                "predict run images",
                "export run export",
            ):
                print(
                    f"{size:>9,}  {arguments:32}{run(arguments, Path(name))}",
                    flush=True,
                )


@main.command()
def embed() -> None:
    for backbone, side, count in (
        ("convnet", 28, 5120),
        ("convnet", 112, 640),
        ("resnet50", 120, 280),
    ):
        with tempfile.TemporaryDirectory() as name:
            images = write_images(Path(name, "images"), count, side, ".jpg")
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
