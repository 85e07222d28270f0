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


def write_detector(path):
    """A stand-in with YuNet's outputs, which finds the red noses of `face_scene`."""
    from onnx import TensorProto, helper, numpy_helper, save

    points = [38.3, 51.7, 73.5, 51.5, 56, 71.7, 41.5, 92.4, 70.7, 92.2]
    fixed = {
        "obj": [1],
        "bbox": [1, 0, np.log(14), np.log(14)],
        "kps": (np.array(points) - [48, 56] * 5) / 8,
    }
    nodes, outputs, arrays = [], [], {}
    for stride in (8, 16, 32):
        for kind, bias in ({"cls": [0]} | fixed).items():
            name = f"{kind}_{stride}"
            kernel = np.zeros((len(bias), 3, 8, 16), np.float32)
            if name == "cls_8":  # Red less green, with a score of 0 at three quarters.
                kernel[0, 2], kernel[0, 1], bias = 4 / 32640, -4 / 32640, [-3]
            arrays |= {f"{name}w": kernel, f"{name}b": np.float32(bias)}
            arrays[f"{name}s"] = np.int64([1, -1, len(bias)])
            steps = {"strides": [stride] * 2, "pads": [0, 0, 0, 8]}
            inputs = ["input", f"{name}w", f"{name}b"]
            nodes += [
                helper.make_node(
                    "Conv", inputs, [f"{name}c"], kernel_shape=[8, 16], **steps
                ),
                helper.make_node(
                    "Transpose", [f"{name}c"], [f"{name}t"], perm=[0, 2, 3, 1]
                ),
                helper.make_node("Reshape", [f"{name}t", f"{name}s"], [name]),
            ]
            shape = [1, (64 // stride) ** 2, len(bias)]
            outputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
    image = helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, 3, 64, 64])
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "noses", [image], outputs, weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)]), path)
    return path


def face_scene(*kinds, index=0):
    """Face n is `pattern(kinds[n])` in grey, in the box (16 + 128n, 24, +112, +112)."""
    scene = np.full((160, 144 + 128 * max(len(kinds) - 1, 0), 3), 128, np.uint8)
    for place, kind in enumerate(kinds):
        face = scene[24:136, 16 + 128 * place :][:, :112]
        face[:] = pattern(kind, index)[..., :1].repeat(7, 0).repeat(7, 1)
        face[56:64, 48:64] = (255, 0, 0)
    return scene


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
