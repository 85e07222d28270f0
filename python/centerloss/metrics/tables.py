"""Scoring features against a row for each class, however many classes there are."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from centerloss.metrics.arrays import Floats, Labels, blocks, inverse_lengths, unit

CLASSES_AT_ONCE = 4000  # Rows of 4,096 scores would share their cache sets.
_FEATURES_AT_ONCE = 256
_FEW = 10
_NEVER = np.finfo(np.float32).min


class Matches(NamedTuple):
    """Each feature's best classes, best first. A tie goes to the earlier class."""

    rows: Labels  # (features, top); -1 where too few classes can be chosen.
    scores: Floats
    probabilities: Floats | None  # By softmax over all the classes, if asked for.


class ClassTable:
    """A feature x scores `x . row + bias` ("dot"), `scale * cos(x, row)` ("cosine")
    or `-|x - row|` ("distance").

    Except under "dot", a row of zeros is a center that has not started, and is never
    chosen. `vectors` may be on disk, and is not copied.
    """

    def __init__(
        self,
        vectors: Floats,
        scoring: str = "dot",
        bias: Floats | None = None,
        scale: float = 1.0,
    ) -> None:
        self.vectors, self.scoring, self.scale = vectors, scoring, scale
        self.cosine, self._bias = scoring == "cosine", bias

    def with_rows(self, vectors: Floats, bias: Floats | None = None) -> "ClassTable":
        return ClassTable(vectors, self.scoring, bias, self.scale)

    @property
    def bias(self) -> Floats | None:
        """Under "distance", what makes `x . row + bias` largest for the nearest row."""
        if self.scoring != "distance":
            return self._bias
        return self._half_squares(np.zeros(self.vectors.shape[1], np.float32))

    def search(
        self,
        features: Floats,
        top: int = 1,
        *,
        softmax: bool = False,
        without: Labels | None = None,
    ) -> Matches:
        """`without` names a row for each feature to pass over, or -1."""
        shape = len(features), min(top, len(self.vectors))
        rows, best = np.full(shape, -1), np.full(shape, -np.inf, np.float32)
        totals = np.zeros((len(features), 1))
        few = len(features) <= _FEATURES_AT_ONCE // 4
        for classes in blocks(len(self.vectors), CLASSES_AT_ONCE * (4 if few else 1)):
            # Rows mapped from a caffemodel start at any byte, which BLAS cannot take.
            vectors = np.require(self.vectors[classes], np.float32, "A")
            for part in blocks(len(features), _FEATURES_AT_ONCE):
                floors = None if softmax else best[part, -1]
                which, scores = self._scores(features[part], vectors, classes, floors)
                if without is not None:
                    own = without[part][which] - classes.start
                    inside = np.flatnonzero((own >= 0) & (own < len(vectors)))
                    scores[inside, own[inside]] = -np.inf
                before = best[part, :1].copy()
                better = scores.max(axis=1) > best[part, -1][which]
                which = which[better]
                _merge(rows[part], best[part], which, scores[better], classes.start)
                if softmax:
                    # The totals are kept relative to the best score so far.
                    peak = best[part, :1]
                    totals[part] *= np.exp(before - peak)
                    scores -= peak
                    totals[part] += np.exp(scores, out=scores).sum(1, keepdims=True)
        if self.scoring == "distance":
            rows[best <= _NEVER] = -1
            for part in blocks(len(features), _FEATURES_AT_ONCE):
                for place, chosen in enumerate(rows[part].T):
                    gaps = features[part] - self.vectors[chosen]
                    best[part, place] = -np.sqrt(np.vecdot(gaps, gaps))
            best[rows < 0] = -np.inf
        probabilities = np.exp(best - best[:, :1]) / totals if softmax else None
        return Matches(rows, best, probabilities)

    def _scores(
        self, features: Floats, vectors: Floats, classes: slice, floors: Floats | None
    ) -> tuple[Labels, Floats]:
        """Some features' numbers and scores; the others stay under their `floors`.

        Under "distance" the scores are only in the right order.
        """
        bias, which = self._bias, np.arange(len(features))
        if self.cosine:
            features = unit(features)
        elif self.scoring == "distance":
            origin, bias = self._centered
            features = features - origin
        scores: Floats = features @ vectors.T
        if self.cosine:
            factors = self._factors[classes]
            if floors is not None:  # In a large table, few products are worth scaling.
                bounds = np.maximum(scores.max(axis=1), 0) * factors.max()
                if not (bounds > floors).all():
                    which = np.flatnonzero(bounds > floors)
                    scores = scores[which]
            scores *= factors
            if not factors.all():
                scores[:, factors == 0] = -np.inf
        if bias is not None:
            scores += bias[classes]
        return which, scores

    @cached_property
    def _factors(self) -> Floats:
        return self.scale * inverse_lengths(self.vectors)

    @cached_property
    def _centered(self) -> tuple[Floats, Floats]:
        """Distances are expanded about a point among the rows. About 0, an offset
        that all features share would cancel the digits that tell them apart."""
        first = self.vectors[:CLASSES_AT_ONCE]
        origin = first.sum(axis=0) / max(int(first.any(axis=1).sum()), 1)
        return origin, self._half_squares(origin)

    def _half_squares(self, origin: Floats) -> Floats:
        halves = np.empty(len(self.vectors), np.float32)
        for part in blocks(len(halves)):
            gaps, started = self.vectors[part] - origin, self.vectors[part].any(axis=1)
            halves[part] = np.where(started, np.vecdot(gaps, gaps) / -2, _NEVER)
        return halves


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
        floors = best[which, -1:]
        if np.isneginf(floors).any():  # No more than `top` of these can count.
            floors = np.maximum(floors, np.partition(scores, -top)[:, [-top]])
        own, found = np.divmod(np.flatnonzero(scores >= floors), scores.shape[1])
        places = np.arange(len(own)) - own.searchsorted(own)
        columns = np.zeros((len(which), places.max() + 1), np.int64)
        values = np.full(columns.shape, -np.inf, np.float32)
        columns[own, places], values[own, places] = found, scores[own, found]
    values = np.hstack([best[which], values])
    columns = np.hstack([rows[which], columns + first])
    order = np.argsort(-values, axis=1, kind="stable")[:, : rows.shape[1]]
    rows[which] = columns[each[:, None], order]
    best[which] = values[each[:, None], order]
