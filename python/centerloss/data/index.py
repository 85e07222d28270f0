"""A data set's index: what is known of each record besides its pixels.

labels.npy    int32, in record order; the Batch layer reads it too
index.npy     a hash of the pixels, the camera, and where the origin starts
origins.bin   file names and the like, each ended by a zero byte
"""

import json
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from centerloss.data.images import Pixels, Record
from centerloss.data.source import Labels, Rows, Source
from centerloss.errors import Error

Hashes = NDArray[np.uint64]
hash_bytes = xxhash.xxh3_64_intdigest

_ENTRY = np.dtype([("hash", "<u8"), ("origin", "<i8"), ("camera", "<i4")])
_LABELS, _ENTRIES, _ORIGINS = "labels.npy", "index.npy", "origins.bin"


class Index(NamedTuple):
    labels: Labels
    hashes: Hashes
    cameras: Labels
    origin: Callable[[int], str]


def hash_pixels(images: Pixels) -> Hashes:
    whole: Any = np.ascontiguousarray(images)
    return np.fromiter(map(hash_bytes, whole), np.uint64, len(whole))


def digest(classes: Sequence[str], labels: Labels, hashes: Hashes) -> str:
    """Changes with any class name, label or pixel, and with the records' order."""
    state = xxhash.xxh3_128(json.dumps(list(classes)).encode())
    state.update(np.asarray(labels, "<i4").tobytes())
    state.update(np.asarray(hashes, "<u8").tobytes())
    return state.hexdigest()


def fingerprint(source: Source) -> str:
    """Identifies data that was not converted, by its labels and its first images."""
    hashes = []
    for image in source.read(np.arange(min(len(source), 16))):
        content: Any = image.values if isinstance(image, Record) else image
        if isinstance(content, str) and os.access(content, os.R_OK):
            content = Path(content).read_bytes()
        content = content.tobytes() if hasattr(content, "tobytes") else content
        hashes.append(hash_bytes(content) if isinstance(content, bytes) else 0)
    return digest(source.classes, source.labels, np.array(hashes, np.uint64))


def write_index(folder: Path, source: Source, hashes: Hashes, order: Rows) -> None:
    """Index the `order` rows of `source`. `hashes` has one for each of its rows."""
    entries = np.empty(len(source), _ENTRY)
    entries["hash"], entries["camera"] = hashes, source.cameras
    with (folder / _ORIGINS).open("wb") as file:
        names = (os.fsencode(source.origin(row)) + b"\0" for row in range(len(source)))
        lengths = np.fromiter(map(file.write, names), np.int64, len(source))
    entries["origin"] = np.cumsum(lengths) - lengths
    np.save(folder / _ENTRIES, entries[order])
    np.save(folder / _LABELS, source.labels[order].astype("<i4"))


def read_index(folder: Path, records: int) -> Index:
    """Map the files, so that opening takes no time however many records there are."""
    try:
        labels, entries = (
            np.asarray(np.load(folder / name, mmap_mode="r"))
            for name in (_LABELS, _ENTRIES)
        )
        with (folder / _ORIGINS).open("rb") as file:
            origins = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if not len(labels) == len(entries) == records or entries.dtype != _ENTRY:
            raise ValueError(f"it does not list {records:,} records")
    except Exception as error:  # NumPy raises many kinds on a damaged header.
        raise Error(
            f"the index of {folder} is damaged ({error}); convert the images again"
        ) from error
    starts = entries["origin"]

    def origin(row: int) -> str:
        start = int(starts[row])
        return os.fsdecode(origins[start : origins.find(b"\0", start)])

    return Index(labels, entries["hash"], entries["camera"], origin)
