"""Class centers as data: named vectors."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from centerloss.errors import Error
from centerloss.metrics.classification import Floats


class Centers:
    """Row i of `vectors` is the center of `classes[i]`. Both are fixed.

    As in the layer, a row of zeros is a center that has not started.
    """

    def __init__(self, classes: Iterable[str], vectors: ArrayLike) -> None:
        self.classes = tuple(map(str, classes))
        self.vectors: NDArray[np.float32] = np.array(vectors, np.float32)
        self.vectors.flags.writeable = False
        self._rows = {name: row for row, name in enumerate(self.classes)}
        if self.vectors.ndim != 2 or len(self.vectors) != len(self.classes):
            raise Error(
                f"{len(self.classes)} classes need one row each, but the vectors "
                f"have the shape {self.vectors.shape}"
            )
        if len(self._rows) < len(self.classes):
            raise Error("a class name is given twice")
        if not np.isfinite(self.vectors).all():
            raise Error("a center holds NaN or infinity")

    def __getitem__(self, name: str) -> Floats:
        vector: Floats = self.vectors[self._rows[name]]
        return vector

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    def __repr__(self) -> str:
        return f"<{len(self.classes)} centers of width {self.vectors.shape[1]}>"

    def for_classes(self, classes: Iterable[str]) -> "Centers":
        """Carry the centers over to another class list. New classes get zeros."""
        names = list(classes)
        vectors = np.zeros((len(names), self.vectors.shape[1]), np.float32)
        for row, name in enumerate(names):
            if name in self:
                vectors[row] = self[name]
        return Centers(names, vectors)

    def distances(self, features: Floats) -> Floats:
        """Euclidean, (rows, classes). A center that has not started is at infinity."""
        origin, shifted, norms = self._shifted
        rows = features - origin
        squares = np.square(rows).sum(axis=1)[:, None] - 2 * rows @ shifted.T + norms
        distances: Floats = np.sqrt(np.maximum(squares, 0))
        return distances

    @cached_property
    def _shifted(self) -> tuple[Floats, Floats, Floats]:
        # Measured from the centers' mean, the expanded square keeps its digits.
        origin = self.vectors.mean(axis=0)
        shifted = self.vectors - origin
        started = self.vectors.any(axis=1)
        return (
            origin,
            shifted,
            np.where(started, np.square(shifted).sum(axis=1), np.inf),
        )
