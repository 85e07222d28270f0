"""What the metrics share: their array types, and the one similarity."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.errors import Error

Floats = NDArray[np.floating[Any]]
Labels = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

SIMILARITY = "cosine"
# Features may be on disk, so they are taken this many rows at a time.
BLOCK = 1024


def blocks(count: int, size: int | None = None) -> Iterator[slice]:
    size = size or BLOCK
    return (slice(start, start + size) for start in range(0, count, size))


def inverse_lengths(vectors: Floats, dtype: Any = np.float32) -> Floats:
    """Of each row; 0 for a row of zeros."""
    lengths = np.empty(len(vectors), dtype)
    for part in blocks(len(vectors)):
        some = np.asarray(vectors[part], dtype)
        lengths[part] = np.sqrt(np.vecdot(some, some))
    return np.divide(1, lengths, out=lengths, where=lengths > 0)


def unit(features: Floats, dtype: Any = np.float32) -> Floats:
    return np.asarray(features * inverse_lengths(features, dtype)[:, None], dtype)


def similarities(first: Floats, second: Floats) -> Floats:
    """Of each row of `first` with the same row of `second`."""
    cosines: Floats = np.vecdot(unit(first), unit(second)).clip(-1, 1)
    return cosines


def rows_of(names: Iterable[str], classes: Iterable[str]) -> Labels:
    """Where each of `names` is among `classes`; -1 if it is not."""
    rows = {name: row for row, name in enumerate(classes)}
    return np.array([rows.get(name, -1) for name in names], np.int64)


def sample_by_class(labels: Labels, most: int, together: int) -> Mask:
    """At most `most` rows, taken `together` at a time from as many classes as fit."""
    random = np.random.default_rng(0)
    labels = random.permutation(labels.max() + 1)[labels]
    order = np.lexsort((random.random(len(labels)), labels))
    place = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    chosen = np.zeros(len(labels), bool)
    chosen[order[np.argsort(place // together, kind="stable")[:most]]] = True
    return chosen


def as_features(values: Any, name: str = "the features") -> NDArray[np.float32]:
    """A caller's array or tensor as finite float32 rows."""
    if hasattr(values, "detach"):  # A PyTorch tensor, on any device and of any type.
        values = values.detach().cpu().float()
    try:
        features = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise Error(f"{name} are not rows of numbers: {error}") from None
    if features.ndim != 2 or not features.size:
        raise Error(f"{name} have the shape {features.shape}, not (rows, width)")
    for part in blocks(len(features)):
        if not (finite := np.isfinite(features[part]).all(axis=1)).all():
            row = part.start + finite.argmin()
            raise Error(f"row {row} of {name} holds NaN or infinity; leave it out")
    return features
