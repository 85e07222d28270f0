"""What a model says about an image, and the ranking of classes behind it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.inference.embedded import Output
from centerloss.metrics.arrays import Floats, Labels, similarities
from centerloss.metrics.tables import ClassTable

UNKNOWN = "unknown"
_BATCHES_AT_ONCE, _ANSWERS_AT_ONCE = 32, 2**18
Head = tuple[str, ClassTable]  # A blob, and the table that it is compared with.


@dataclass(frozen=True, slots=True)
class Prediction:
    image: str  # Its file, or the class that its record is stored under.
    name: str
    probability: float | None  # By softmax; None when chosen by the centers.
    distance: float | None  # Euclidean, to the class's center; None without centers.
    similarity: float | None  # The cosine with that center.

    def __iter__(self) -> Iterator[Any]:
        return iter((self.image, self.name, self.probability, self.distance))


class Verdict(NamedTuple):
    same: bool
    similarity: float
    threshold: float

    def __bool__(self) -> bool:
        """So that `if model.verify(a, b):` does not let everyone in."""
        return self.same


def check_width(centers: Floats, features: Floats) -> None:
    if centers.shape[1] != features.shape[1]:
        raise Error(
            f"the centers are {centers.shape[1]} wide, and the model's features "
            f"{features.shape[1]}"
        )


def rank(
    source: Source,
    outputs: Iterable[Output],
    names: Sequence[str],
    top: int,
    chooser: Head,
    centers: Head | None,
) -> Iterator[list[Prediction]]:
    """A list for each record of `source`, empty if it has no output.

    `chooser` is a classifier, or else `centers` itself.
    """
    if top < 1:
        raise Error(f"top is {top}; it must be 1 or more")
    (blob, table), softmax, done = chooser, chooser is not centers, 0
    for rows, blobs in _regrouped(outputs, _ANSWERS_AT_ONCE // top):
        if centers:
            check_width(centers[1].vectors, blobs[centers[0]])
        found = table.search(blobs[blob], top, softmax=softmax)
        measures = np.full((*found.rows.shape, 3), None)
        if softmax:
            measures[..., 0] = found.probabilities
        if centers:
            features = blobs[centers[0]]
            for place, chosen in enumerate(found.rows.T):
                vectors = centers[1].vectors[chosen]
                distances = np.linalg.norm(features - vectors, axis=1)
                measures[:, place, 1] = np.where(vectors.any(axis=1), distances, np.inf)
                measures[:, place, 2] = similarities(features, vectors)
        for row, labels, values in zip(
            rows.tolist(), found.rows.tolist(), measures.tolist(), strict=True
        ):
            yield from ([] for _ in range(done, row))
            done, image = row + 1, source.title(row)
            if labels[0] < 0:
                raise Error("no center has started; train for longer")
            yield [
                Prediction(image, names[label], *measured)
                for label, measured in zip(labels, values, strict=True)
                if label >= 0
            ]
    yield from ([] for _ in range(done, len(source)))


def _regrouped(
    outputs: Iterable[Output], size: int
) -> Iterator[tuple[Labels, dict[str, Floats]]]:
    """Large groups read a large table less often, and NumPy's threads, which spin
    after each product, then take little from the net's."""
    stream = iter(outputs)
    while True:
        group, rows = [], []
        for batch, blobs in islice(stream, _BATCHES_AT_ONCE):
            group.append(blobs)
            rows += batch.rows.tolist()
            if len(rows) >= size:
                break
        if not group:
            return
        joined = {name: np.concatenate([b[name] for b in group]) for name in group[0]}
        yield np.array(rows), joined
