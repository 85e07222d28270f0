"""Class centers as data: named vectors, and the means and scatter of features."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from centerloss.errors import Error
from centerloss.metrics.arrays import Floats, Labels, blocks, rows_of
from centerloss.metrics.tables import ClassTable


class Centers:
    """Row i of `vectors` is the center of `classes[i]`. Both are fixed.

    As in the layer, a row of zeros is a center that has not started. `scoring` says
    which center is nearest to a feature: by "cosine", or by Euclidean "distance".
    `images` has the hashes of the images that they are the means of, if that is known.
    """

    def __init__(
        self,
        classes: Iterable[str],
        vectors: ArrayLike,
        scoring: str = "cosine",
        images: NDArray[np.uint64] | None = None,
    ) -> None:
        if scoring not in ("cosine", "distance"):
            raise Error(f"scoring is {scoring!r}; it must be 'cosine' or 'distance'")
        self.classes, self.scoring = tuple(map(str, classes)), scoring
        self.images = images
        # A table may take gigabytes, so one that is already read-only is not copied.
        fixed = isinstance(vectors, np.ndarray) and not vectors.flags.writeable
        self.vectors: NDArray[np.float32] = read_only(
            np.array(vectors, np.float32, copy=None if fixed else True)
        )
        if self.vectors.ndim != 2 or len(self.vectors) != len(self.classes):
            raise Error(
                f"{len(self.classes)} classes need one row each, but the vectors "
                f"have the shape {self.vectors.shape}"
            )
        if len(set(self.classes)) < len(self.classes):
            raise Error("a class name is given twice")
        parts = blocks(len(self.vectors))
        if not all(np.isfinite(self.vectors[part]).all() for part in parts):
            raise Error("a center holds NaN or infinity")

    def __getitem__(self, name: str) -> Floats:
        vector: Floats = self.vectors[self._rows[name]]
        return vector

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    def __repr__(self) -> str:
        return f"<{len(self.classes)} centers of width {self.vectors.shape[1]}>"

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.classes)}

    @cached_property
    def table(self) -> ClassTable:
        return ClassTable(self.vectors, self.scoring)

    def for_classes(self, classes: Iterable[str]) -> "Centers":
        """Carry the centers over to another class list. New classes get zeros."""
        names = list(classes)
        rows = rows_of(names, self.classes)
        vectors = self.vectors[rows]
        vectors[rows < 0] = 0
        return Centers(names, read_only(vectors), self.scoring, self.images)


def read_only(array: NDArray[np.float32]) -> NDArray[np.float32]:
    array.flags.writeable = False
    return array


def class_means(features: Floats, labels: Labels, classes: int) -> NDArray[np.float32]:
    """Zeros for a class that has no row. Rows with a negative label are left out."""
    means = np.zeros((classes, features.shape[1]), np.float32)
    for own, sizes, sums, _ in _class_sums(features, labels):
        means[own] = sums / sizes[:, None]
    return means


def scatter(features: Floats, labels: Labels) -> float | None:
    """Within-class over between-class sum of squares; None if either is absent."""
    squares = explained = 0.0
    total, rows, classes = np.zeros(features.shape[1]), 0, 0
    for _, sizes, sums, block_squares in _class_sums(features, labels):
        squares += block_squares
        explained += float((np.vecdot(sums, sums) / sizes).sum())
        total += sums.sum(axis=0)
        rows, classes = rows + int(sizes.sum()), classes + len(sizes)
    between = explained - float(total @ total) / rows
    if between <= 1e-12 * squares or rows == classes:
        return None
    return max(squares - explained, 0) / between


def _class_sums(
    features: Floats, labels: Labels
) -> Iterator[tuple[Labels, Labels, Floats, float]]:
    """For each block of rows in class order: the labels, sizes and sums of the
    classes that end in it, and its sum of squares."""
    order = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
    sizes, carried = np.bincount(labels[order]), 0.0
    for part in blocks(len(order)):
        wide, own = features[order[part]].astype(np.float64), labels[order[part]]
        firsts = np.flatnonzero(np.diff(own, prepend=-1))
        sums = np.add.reduceat(wide, firsts)
        sums[0] += carried
        goes_on = bool(part.stop < len(order) and labels[order[part.stop]] == own[-1])
        carried = sums[-1] if goes_on else 0.0
        ended = own[firsts[: len(firsts) - goes_on]]
        yield ended, sizes[ended], sums[: len(ended)], float(np.vdot(wide, wide))
