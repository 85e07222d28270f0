"""What the metrics share: their array types, and the one similarity."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Labels = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

SIMILARITY = "cosine"
# Features may be on disk, so they are taken this many rows at a time.
BLOCK = 1024


def blocks(count: int, size: int | None = None) -> Iterator[slice]:
    size = size or BLOCK
    return (slice(start, start + size) for start in range(0, count, size))


def inverse_lengths(vectors: Floats) -> NDArray[np.float32]:
    """Of each row; 0 for a row of zeros."""
    lengths = np.empty(len(vectors), np.float32)
    for part in blocks(len(vectors)):
        lengths[part] = np.sqrt(np.vecdot(vectors[part], vectors[part]))
    return np.divide(1, lengths, out=lengths, where=lengths > 0)


def unit(features: Floats) -> NDArray[np.float32]:
    return np.asarray(features * inverse_lengths(features)[:, None], np.float32)


def similarities(first: Floats, second: Floats) -> Floats:
    """Of each row of `first` with the same row of `second`."""
    cosines: Floats = np.vecdot(unit(first), unit(second)).clip(-1, 1)
    return cosines


def rows_of(names: Iterable[str], classes: Iterable[str]) -> Labels:
    """Where each of `names` is among `classes`; -1 if it is not."""
    rows = {name: row for row, name in enumerate(classes)}
    return np.array([rows.get(name, -1) for name in names], np.int64)
