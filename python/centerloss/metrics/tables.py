"""Scoring features against a row for each class, however many classes there are."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from centerloss.metrics.arrays import Floats, Labels, blocks, inverse_lengths, unit

CLASSES_AT_ONCE = 4096
_FEATURES_AT_ONCE = 256
_FEW = 10


class Found(NamedTuple):
    """Each feature's best classes, best first. A tie goes to the earlier class."""

    rows: Labels  # (features, top); -1 where too few classes can be chosen.
    scores: Floats
    probabilities: Floats | None  # By softmax over all the classes, if asked for.


@dataclass(frozen=True, eq=False)
class ClassTable:
    """Scores are `feature . row + bias`, or with `cosine`, `scale` times the cosine.

    Under `cosine` a row of zeros, a center that has not started, is never chosen.
    `vectors` may be on disk, and is not copied.
    """

    vectors: Floats
    bias: Floats | None = None
    cosine: bool = False
    scale: float = 1.0

    def search(
        self,
        features: Floats,
        top: int = 1,
        *,
        softmax: bool = False,
        without: Labels | None = None,
    ) -> Found:
        """`without` names a row for each feature to pass over, or -1."""
        shape = len(features), min(top, len(self.vectors))
        rows, best = np.full(shape, -1), np.full(shape, -np.inf, np.float32)
        totals = np.zeros((len(features), 1))
        for classes in blocks(len(self.vectors), CLASSES_AT_ONCE):
            # Rows mapped from a caffemodel start at any byte, which BLAS cannot take.
            vectors = np.require(self.vectors[classes], np.float32, "A")
            for part in blocks(len(features), _FEATURES_AT_ONCE):
                scores = self._scores(features[part], vectors, classes)
                if without is not None:
                    own = without[part] - classes.start
                    inside = np.flatnonzero((own >= 0) & (own < len(vectors)))
                    scores[inside, own[inside]] = -np.inf
                before = best[part, :1].copy()
                better = np.flatnonzero(scores.max(axis=1) > best[part, -1])
                _merge(rows[part], best[part], better, scores[better], classes.start)
                if softmax:
                    # The totals are kept relative to the best score so far.
                    peak = best[part, :1]
                    totals[part] *= np.exp(before - peak)
                    scores -= peak
                    totals[part] += np.exp(scores, out=scores).sum(1, keepdims=True)
        probabilities = np.exp(best - best[:, :1]) / totals if softmax else None
        return Found(rows, best, probabilities)

    def _scores(self, features: Floats, vectors: Floats, classes: slice) -> Floats:
        scores: Floats = (unit(features) if self.cosine else features) @ vectors.T
        if self.cosine:
            factors = self._factors[classes]
            scores *= factors
            scores[:, factors == 0] = -np.inf
        if self.bias is not None:
            scores += self.bias[classes]
        return scores

    @cached_property
    def _factors(self) -> Floats:
        return self.scale * inverse_lengths(self.vectors)


def _merge(
    rows: Labels, best: Floats, which: Labels, scores: Floats, first: int
) -> None:
    """Update `rows` and `best` of the features `which` from more classes' `scores`."""
    if not len(which):
        return
    top, each = min(rows.shape[1], scores.shape[1]), np.arange(len(which))
    if top <= _FEW:  # A pass for each is several times faster than any sort.
        columns = np.empty((len(which), top), np.int64)
        values = np.empty(columns.shape, np.float32)
        for place in range(top):
            column = columns[:, place] = scores.argmax(axis=1)
            values[:, place] = scores[each, column]
            scores[each, column] = -np.inf
    else:
        columns = np.argsort(-scores, axis=1, kind="stable")[:, :top]
        values = np.take_along_axis(scores, columns, 1)
    values = np.hstack([best[which], values])
    columns = np.hstack([rows[which], columns + first])
    order = np.argsort(-values, axis=1, kind="stable")[:, : rows.shape[1]]
    rows[which] = columns[each[:, None], order]
    best[which] = values[each[:, None], order]
