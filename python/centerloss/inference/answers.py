"""What a model says about an image, and the ranking of classes behind it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from centerloss.data.faces import Faces
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.inference.embedded import Output
from centerloss.inference.rejection import sign
from centerloss.metrics.arrays import Floats, Labels, blocks, similarities
from centerloss.metrics.tables import ClassTable
from centerloss.preparation.prepare import Box

UNKNOWN = "unknown"
_BATCHES_AT_ONCE, _ANSWERS_AT_ONCE = 32, 2**18
_MEASURES = ("probability", "distance", "similarity")
Blobs = Mapping[str, Floats]


@dataclass(frozen=True, slots=True)
class Prediction:
    image: str  # Its file, or the class that its record is stored under.
    name: str
    probability: float | None  # By softmax; None when chosen by the centers.
    distance: float | None  # Euclidean, to the class's center; None without centers.
    similarity: float | None  # The cosine with that center.
    box: Box | None = None  # Of a face in its photo: left, top, right, bottom.


class Verdict(NamedTuple):
    same: bool
    similarity: float
    threshold: float

    def __bool__(self) -> bool:
        """So that `if model.verify(a, b):` does not let everyone in."""
        return self.same


class Lookup(NamedTuple):
    """A blob of the net, and the table that it is compared with."""

    blob: str
    table: ClassTable


@dataclass(frozen=True)
class Ranker:
    """Ranks the classes `names` by the classifier, or else by the centers."""

    names: Sequence[str]
    classifier: Lookup | None
    centers: Lookup | None

    @property
    def blobs(self) -> list[str]:
        return [lookup.blob for lookup in (self.classifier, self.centers) if lookup]

    @property
    def measures(self) -> list[str]:
        """The fields that its predictions fill."""
        filled = self.classifier, self.centers, self.centers
        return [name for name, lookup in zip(_MEASURES, filled, strict=True) if lookup]

    def measure(self, blobs: Blobs, top: int = 1) -> tuple[Labels, dict[str, Floats]]:
        """Each row's `top` classes, and its `measures` for each of them."""
        chooser = self.classifier or self.centers
        assert chooser
        if self.centers:
            check_width(self.centers.table.vectors, blobs[self.centers.blob])
        softmax = self.classifier is not None
        found = chooser.table.search(blobs[chooser.blob], top, softmax=softmax)
        measures = {name: np.empty(found.rows.shape, "f4") for name in self.measures}
        if found.probabilities is not None:
            measures["probability"][...] = found.probabilities
        for part in blocks(len(found.rows)) if self.centers else ():
            assert self.centers
            features = blobs[self.centers.blob][part]
            for place, chosen in enumerate(found.rows[part].T):
                vectors = self.centers.table.vectors[chosen]
                distances = np.linalg.norm(features - vectors, axis=1)
                distances[~vectors.any(axis=1)] = np.inf
                measures["distance"][part, place] = distances
                measures["similarity"][part, place] = similarities(features, vectors)
        return found.rows, dict(measures)

    def rank(
        self, images: Iterable[str], blobs: Blobs, top: int
    ) -> Iterator[list[Prediction]]:
        """A list for each row of `blobs`, which `images` name."""
        check_top(top)
        labels, measures = self.measure(blobs, top)
        fields = np.full((*labels.shape, len(_MEASURES)), None)
        for name, values in measures.items():
            fields[..., _MEASURES.index(name)] = values
        for image, best, rows in zip(
            images, labels.tolist(), fields.tolist(), strict=True
        ):
            if best[0] < 0:
                raise Error("no center has started; train for longer")
            yield [
                Prediction(image, self.names[label], *measured)
                for label, measured in zip(best, rows, strict=True)
                if label >= 0
            ]

    def rank_all(
        self, source: Source, outputs: Iterable[Output], top: int
    ) -> Iterator[list[Prediction]]:
        """A list for each record of `source`, empty if it has no output."""
        check_top(top)
        done = 0
        for rows, blobs in _regrouped(outputs, _ANSWERS_AT_ONCE // top):
            answers = self.rank(map(source.title, rows), blobs, top)
            for row, ranked in zip(rows, answers, strict=True):
                yield from ([] for _ in range(done, row))
                done = row + 1
                yield ranked
        yield from ([] for _ in range(done, len(source)))


def by_image(
    faces: Faces, found: Iterable[list[Prediction]]
) -> Iterator[list[Prediction]]:
    """`found` has a list for each face. Those of one image are joined, with boxes."""
    each = zip(faces.rows.tolist(), faces.boxes, found, strict=True)
    for _, group in groupby(each, itemgetter(0)):
        yield [
            replace(answer, box=box) if box else answer
            for _, box, ranked in group
            for answer in ranked
        ]


def accepted(
    ranked: list[Prediction], score: str, threshold: float
) -> list[Prediction]:
    """The predictions whose `score` is on the right side of `threshold`."""
    return [p for p in ranked if sign(score) * (getattr(p, score) - threshold) > 0]


def as_unknown(ranked: list[Prediction]) -> list[Prediction]:
    return [replace(best, name=UNKNOWN) for best in ranked[:1]]


def check_top(top: int) -> None:
    if top < 1:
        raise Error(f"top is {top}; it must be 1 or more")


def check_width(centers: Floats, features: Floats) -> None:
    if centers.shape[1] != features.shape[1]:
        raise Error(
            f"the centers are {centers.shape[1]} wide, and the features "
            f"{features.shape[1]}"
        )


def _regrouped(
    outputs: Iterable[Output], size: int
) -> Iterator[tuple[list[int], dict[str, Floats]]]:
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
        yield (
            rows,
            {name: np.concatenate([b[name] for b in group]) for name in group[0]},
        )
