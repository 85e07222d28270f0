"""An LMDB of Caffe's Datum records."""

import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import lmdb
import numpy as np
from google.protobuf.message import DecodeError

from caffe.proto import caffe_pb2
from centerloss.data.images import AnyImage, ImageFormat, Pixels, Record
from centerloss.data.source import Rows
from centerloss.errors import Error

KEY = b"%010d"  # Of a record of ours, from its row.

# A process may open an LMDB only once, so all that read one share its handle.
_handles: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
_opening = threading.Lock()


def is_lmdb(path: Path) -> bool:
    return (path / "data.mdb").is_file()


def create(path: Path, size: int) -> Any:
    return _open(path, map_size=size, sync=False, mode=0o666)


def serialize(
    images: Iterable[Pixels], labels: Iterable[int], format: ImageFormat
) -> Iterator[bytes]:
    """Messages that are joined parse as one, so what records share is made once."""
    datum: Any = caffe_pb2.Datum
    shape = dict(zip(("channels", "height", "width"), format.shape, strict=True))
    start = datum(**shape, data=bytes(format.nbytes)).SerializeToString()[
        : -format.nbytes
    ]
    end = cache(lambda label: datum(label=label).SerializeToString())
    for image, label in zip(images, labels, strict=True):
        if format.is_vector:
            values = image.ravel().tolist()
            yield datum(**shape, label=label, float_data=values).SerializeToString()
        else:
            yield start + image.tobytes() + end(label)


def all_datums(path: Path) -> Iterator[Any]:
    with _transaction(path) as transaction:
        values = transaction.cursor().iternext(keys=False)
        yield from map(caffe_pb2.Datum.FromString, values)


def datums_at(path: Path, rows: Rows) -> Iterator[Any]:
    """Records of an LMDB of ours, whose keys are their rows."""
    with _transaction(path) as transaction:
        for row in rows:
            if (value := transaction.get(KEY % row)) is None:
                raise DecodeError(f"it lacks record {row}")
            yield caffe_pb2.Datum.FromString(value)


def image_of(datum: Any, path: Path, format: ImageFormat | None = None) -> AnyImage:
    data: bytes = datum.data
    if datum.encoded:
        return data
    shape = datum.channels, datum.height, datum.width
    if not data and len(datum.float_data) == math.prod(shape) == max(shape) > 0:
        return Record(np.array(datum.float_data, np.float32))
    if shape[0] not in (1, 3) or not 0 < len(data) == math.prod(shape):
        raise Error(f"a record of {path} is neither an image of bytes nor a vector")
    return Record(np.ndarray(shape, np.uint8, data)[::-1].transpose(1, 2, 0), format)


def _open(path: Path, **options: Any) -> Any:
    return lmdb.open(os.fsencode(path), **options)  # The name need not be UTF-8.


def _open_to_read(path: Path, mode: int) -> Any:
    """With the lock that keeps a writer from reusing pages, unless none can write."""
    ours = (path / "dataset.json").is_file()  # These never change.
    if ours or not mode & 0o222 or os.statvfs(path).f_flag & os.ST_RDONLY:
        return _open(path, readonly=True, lock=False)
    lock = path / "lock.mdb"
    if not os.access(lock if lock.exists() else path, os.W_OK):
        raise Error(
            f"cannot lock the LMDB {path}; if nothing writes to it, say so with "
            f"`chmod a-w {path}/data.mdb`"
        )
    return _open(path, readonly=True, mode=0o666)


@contextmanager
def _transaction(path: Path) -> Iterator[Any]:
    try:
        status = (path / "data.mdb").stat()
        with _opening:
            database = _handles.get(key := (status.st_dev, status.st_ino))
            if database is None:
                database = _handles[key] = _open_to_read(path, status.st_mode)
        # Reading past the end of a mapped file would kill the process.
        pages = database.info()["last_pgno"] + 1
        if status.st_size < pages * database.stat()["psize"]:
            raise DecodeError("it is cut off")
        with database.begin() as transaction:
            yield transaction
    except (lmdb.Error, DecodeError, OSError) as error:
        raise Error(f"cannot read the LMDB {path}: {error}") from error
