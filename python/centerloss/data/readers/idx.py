"""MNIST's IDX files: one of images, and one of labels beside it."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from centerloss.data.images import ImageFormat, Record
from centerloss.data.readers.streams import DAMAGE, open_binary, pick, plain_name
from centerloss.data.source import Rows, Source
from centerloss.errors import Error

_LABEL_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4"}
_NAME = re.compile(r"(.*)(images|labels)[-_.]idx\d(?:[-_.]\w+)?")


def is_idx(name: str) -> bool:
    return _NAME.fullmatch(plain_name(name)) is not None


def find(folder: Path, kind: str) -> dict[str, Path]:
    """The "images" or "labels" files by prefix, such as "train-"; one copy of each."""
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("*[iI][dD][xX]*")):
        match = _NAME.fullmatch(plain_name(path.name))
        if match and match[2] == kind and path.is_file() and path.name[0] != ".":
            found.setdefault(match[1], path)
    return found


def open_idx(path: Path) -> Source:
    """The pair of files that `path`, either one of them, belongs to."""
    prefix = _NAME.sub(r"\1", plain_name(path.name))
    images, label_file = (
        find(path.parent, kind).get(prefix) for kind in ("images", "labels")
    )
    if images is None or label_file is None:
        missing = "labels-idx1" if images else "images-idx3"
        raise Error(f"{path} needs the file {prefix}{missing}-ubyte beside it")
    with _reading(label_file) as (file, code, shape):
        if code not in _LABEL_TYPES or len(shape) != 1:
            raise Error(f"{label_file} does not hold one whole number for each image")
        kind = np.dtype(_LABEL_TYPES[code])
        content = file.read()
        if len(content) != shape[0] * kind.itemsize:
            raise EOFError(f"its length does not fit {shape[0]} labels")
        labels = np.frombuffer(content, kind)
    with _reading(images) as (file, code, shape):
        if code != 0x08 or len(shape) < 3 or shape[3:] not in ((), (1,), (3,)):
            raise Error(f"{images} does not hold grey or RGB images of bytes")
        if shape[0] != len(labels):
            raise Error(
                f"{images} has {shape[0]} images but {label_file} has "
                f"{len(labels)} labels"
            )
        format = ImageFormat(math.prod(shape[3:]), shape[1], shape[2])

    def records() -> Iterator[bytes]:
        size = math.prod(format.shape)
        with _reading(images) as (file, _, _):
            for index in range(len(labels)):
                record = file.read(size)
                if len(record) < size:
                    raise EOFError(f"it ends in image {index + 1} of {len(labels)}")
                # Reading to the end also checks gzip's checksum.
                if index + 1 == len(labels) and file.read(1):
                    raise EOFError(f"it goes on after its {len(labels)} images")
                yield record

    def read(rows: Rows) -> Iterator[Record]:
        size = format.height, format.width, format.channels
        return (Record(np.ndarray(size, np.uint8, r)) for r in pick(records(), rows))

    return Source.of(images, labels, lambda row: f"{images}#{row}", read, format=format)


@contextmanager
def _reading(path: Path) -> Iterator[tuple[IO[bytes], int, tuple[int, ...]]]:
    """Yield the file after its header, with the header's type code and shape."""
    try:
        with open_binary(path) as file:
            zero, code, axes = struct.unpack(">HBB", file.read(4))
            if zero:
                raise Error(
                    f"{path} has no IDX header; if it is compressed, its name must "
                    "end in .gz"
                )
            yield file, code, struct.unpack(f">{axes}I", file.read(4 * axes))
    except (*DAMAGE, struct.error) as error:
        raise Error(f"{path} is cut off or damaged: {error}") from error
