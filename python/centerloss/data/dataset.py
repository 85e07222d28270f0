"""A data set: a Caffe LMDB of Datum records, with `dataset.json` beside its files."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
from google.protobuf.message import DecodeError

from caffe.proto import caffe_pb2
from centerloss.data.images import ImageFormat
from centerloss.data.source import Sample, Source
from centerloss.errors import Error
from centerloss.files import PathLike, read_json, write_json

MARKER = "dataset.json"


@dataclass(frozen=True)
class Dataset:
    """What `convert` wrote. Label i stands for `classes[i]`."""

    path: Path
    classes: list[str]
    counts: list[int]  # Images of each class.
    format: ImageFormat
    mean: list[float]  # Of each channel, on the scale 0 to 255.
    std: float  # Over all channels, about their means.
    skipped: dict[str, int]  # What the source held that is not here, by reason.

    @classmethod
    def open(cls, path: PathLike) -> "Dataset":
        folder = Path(path).resolve()
        if not folder.exists():
            raise Error(f"{path} does not exist")
        if not (folder / MARKER).is_file():
            raise Error(
                f"{path} is not a converted data set; make one with "
                f"`centerloss convert {path} OUT`"
            )
        keys = ("classes", "counts", "format", "mean", "std", "skipped")
        stored = read_json(folder / MARKER, *keys)
        stored["format"] = ImageFormat(**stored["format"])
        return cls(folder, *(stored[key] for key in keys))

    def __len__(self) -> int:
        return sum(self.counts)

    def __fspath__(self) -> str:
        return str(self.path)

    def save(self) -> None:
        content = asdict(self)
        del content["path"]
        write_json(self.path / MARKER, content)

    def source(self) -> Source:
        counts = Counter(dict(zip(self.classes, self.counts, strict=True)))
        return Source(
            +counts, lambda: _samples(self.path, self.classes), format=self.format
        )


def is_lmdb(path: Path) -> bool:
    return (path / "data.mdb").is_file()


def open_lmdb(path: Path) -> Source:
    """One of our data sets, or an LMDB from Caffe's `convert_imageset`."""
    if (path / MARKER).is_file():
        return Dataset.open(path).source()
    return Source(Counter(s.label for s in _samples(path)), lambda: _samples(path))


def _samples(path: Path, classes: Sequence[str] | None = None) -> Iterator[Sample]:
    try:
        # No lock: Caffe may hold this LMDB open in the same process, and closing a
        # second handle on the lock file would release Caffe's locks too.
        with (
            lmdb.open(str(path), readonly=True, lock=False) as database,
            database.begin() as transaction,
        ):
            for value in transaction.cursor().iternext(keys=False):
                datum = caffe_pb2.Datum.FromString(value)
                label = classes[datum.label] if classes else str(datum.label)
                yield Sample(label, _image(datum))
    except (lmdb.Error, DecodeError, IndexError) as error:
        raise Error(f"cannot read images from the LMDB {path}: {error}") from error


def _image(datum: Any) -> Any:
    data = datum.data
    if datum.encoded:
        return data
    shape = datum.channels, datum.height, datum.width
    if shape[0] not in (1, 3) or len(data) != math.prod(shape):
        raise DecodeError("a record is not a grey or colour image of bytes")
    return np.ndarray(shape, np.uint8, data)
