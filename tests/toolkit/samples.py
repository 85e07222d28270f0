"""Generated images and files for the workflow tests, and a way to run commands."""

import gzip
import io
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from centerloss.data.batches import read_pixels
from centerloss.nets.weights import read_weights

COMMAND = [sys.executable, "-m", "centerloss"]
TINY = {"width": 4, "feature_width": 8, "batch_size": 16, "steps": 60}


def run_cli(*arguments, cwd=None, status=0):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def run_caffe(*arguments, cwd=None):
    binary = shutil.which("caffe", path=Path(sys.executable).parent) or "caffe"
    result = subprocess.run(
        [binary, *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def pattern(kind, index, size=16):
    """Image `index` of class `kind`: that class's coloured blocks, with noise."""
    blocks = np.random.default_rng(kind).integers(0, 256, (4, 4, 3))
    clean = np.kron(blocks, np.ones((size // 4, size // 4, 1)))
    noise = np.random.default_rng([kind, index]).normal(0, 50, clean.shape)
    return (clean + noise).clip(0, 255).astype(np.uint8)


def encoded(image, kind="PNG", **options):
    """The bytes of a file that holds a PIL image or an array."""
    file = io.BytesIO()
    picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    picture.save(file, kind, **options)
    return file.getvalue()


def write_dots(root, names):
    """An image for each name, whose one grey level is the name's place."""
    for level, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(np.full((2, 2), level, np.uint8)))
    return root


def write_folders(root, kinds, indices, size=16):
    for kind in kinds:
        (root / f"c{kind}").mkdir(parents=True, exist_ok=True)
        for index in indices:
            image = Image.fromarray(pattern(kind, index, size))
            image.save(root / f"c{kind}" / f"c{kind}_{index:04}.png")
    return root


def write_idx(folder, prefix, images, labels, zipped=False):
    folder.mkdir(exist_ok=True)
    for name, array in (("images-idx3", images), ("labels-idx1", labels)):
        array = np.asarray(array, np.uint8)
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        content = header + array.tobytes()
        path = folder / f"{prefix}-{name}-ubyte{'.gz' * zipped}"
        path.write_bytes(gzip.compress(content) if zipped else content)
    return folder


def gnt_record(character, pixels):
    height, width = pixels.shape
    tag = character.encode("gbk").ljust(2, b"\0")
    header = struct.pack("<I2sHH", 10 + width * height, tag, width, height)
    return header + pixels.astype(np.uint8).tobytes()


def contents(dataset):
    """The class name and pixels of each record, in order."""
    source = dataset.source()
    pixels = read_pixels(source, range(len(source)), dataset.format)
    return [(source.title(row), image.tobytes()) for row, image in enumerate(pixels)]


def weights(model):
    return read_weights(model.weights)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
