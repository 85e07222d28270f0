"""Time `convert` from each kind of source, with its peak memory.

python benchmarks/readers.py 1000 100000
python benchmarks/readers.py 4000000 --kind identities
"""

import io
import shutil
import struct
import subprocess
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from workflows import IMAGES_PER_CLASS, run, write_images


def folders(root: Path, count: int) -> Path:
    path = root / "photos"
    return path if path.exists() else write_images(path, count, 64)


def listed(root: Path, count: int) -> Path:
    files = sorted(folders(root, count).glob("*/*"))
    lines = (
        f"{file.relative_to(root)} {row // IMAGES_PER_CLASS}\n"
        for row, file in enumerate(files)
    )
    (root / "list.txt").write_text("".join(lines))
    return root / "list.txt"


def zipped(root: Path, count: int) -> Path:
    with zipfile.ZipFile(root / "packed.zip", "w") as archive:
        for file in folders(root, count).glob("*/*"):
            archive.write(file, file.relative_to(root))
    return root / "packed.zip"


def tarred(root: Path, count: int) -> Path:
    path = root / "packed.tar.gz"
    command = ["tar", "czf", path.name, "--hard-dereference", folders(root, count).name]
    subprocess.run(command, cwd=root, check=True)
    return path


def noise(count: int, *shape: int) -> NDArray[np.uint8]:
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)


def recordio(root: Path, count: int) -> Path:
    image = io.BytesIO()
    Image.fromarray(noise(8, 8)).resize((64, 64)).save(image, "JPEG")
    with (root / "train.rec").open("wb") as file:
        for row in range(count):
            payload = struct.pack("<IfQQ", 0, row // IMAGES_PER_CLASS, row, 0)
            payload += image.getvalue()
            file.write(struct.pack("<II", 0xCED7230A, len(payload)))
            file.write(payload + bytes(-len(payload) % 4))
    return root / "train.rec"


def gnt(root: Path, count: int) -> Path:
    with (root / "samples.gnt").open("wb") as file:
        for row, pixels in enumerate(noise(count, 64, 64)):
            tag = bytes((0xB0 + row // 94 % 39, 0xA1 + row % 94))
            file.write(struct.pack("<I2sHH", 10 + pixels.size, tag, 64, 64))
            file.write(pixels.data)
    return root / "samples.gnt"


def idx(root: Path, count: int) -> Path:
    (root / "idx").mkdir()
    arrays = {"images-idx3": noise(count, 28, 28), "labels-idx1": noise(count) % 10}
    for name, array in arrays.items():
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (root / f"idx/train-{name}-ubyte").write_bytes(header + array.tobytes())
    return root / "idx"


def arrays(name: str, per_class: int, *shape: int) -> Callable[[Path, int], Path]:
    def write(root: Path, count: int) -> Path:
        np.savez(root / name, x=noise(count, *shape), y=np.arange(count) // per_class)
        return root / name

    return write


KINDS = {
    "folders": folders,
    "list": listed,
    "zip": zipped,
    "tar.gz": tarred,
    "rec": recordio,
    "gnt": gnt,
    "idx": idx,
    "npz": arrays("images.npz", IMAGES_PER_CLASS, 28, 28),
    "vectors": arrays("vectors.npz", IMAGES_PER_CLASS, 128),
    "identities": arrays("identities.npz", 4, 8, 8),
}


@click.command(help=__doc__)
@click.argument("counts", type=int, nargs=-1, required=True)
@click.option("--kind", "kinds", type=click.Choice(list(KINDS)), multiple=True)
def main(counts: tuple[int, ...], kinds: tuple[str, ...]) -> None:
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            for kind in kinds or KINDS:
                source = KINDS[kind](root, count)
                size = "--size 28" if source.suffix != ".npz" else ""
                cost = run(f"convert {source.name} out {size}", root)
                print(f"{kind:12}{count:10,} {cost}", flush=True)
                shutil.rmtree(root / "out")


if __name__ == "__main__":
    main()
