"""Scores on new classes, by the cosine similarity of pairs of features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.metrics.arrays import Floats, Labels, Mask, blocks, unit
from centerloss.report import progress

FARS = (0.01, 0.001, 0.0001)
_HISTOGRAM_BARS = 80
# Pairs are counted in bins, not kept. A bin is the leading bits of the float32
# distance 1 - cosine, so it is 0.003% wide however close the features lie.
_SHIFT = 8
_NEAREST, _FARTHEST = np.float32(2**-24), np.float32(2)
_FIRST_BIN = int(_NEAREST.view(np.int32)) >> _SHIFT
_BINS = (int(_FARTHEST.view(np.int32)) >> _SHIFT) - _FIRST_BIN + 1


@dataclass(frozen=True)
class Roc:
    """The shares of pairs whose similarity is above each of falling thresholds."""

    thresholds: Floats
    far: Floats  # Of the different-class pairs.
    tar: Floats  # Of the same-class pairs.
    same_pairs: int
    different_pairs: int

    @classmethod
    def from_bins(cls, same: Labels, different: Labels) -> "Roc":
        used = np.flatnonzero(same + different)
        edges = ((used + _FIRST_BIN + 1) << _SHIFT).astype(np.int32).view(np.float32)
        return cls(
            np.append(1.0, 1 - edges.astype(np.float64)),
            np.append(0.0, np.cumsum(different[used]) / different.sum()),
            np.append(0.0, np.cumsum(same[used]) / max(same.sum(), 1)),
            int(same.sum()),
            int(different.sum()),
        )

    @classmethod
    def from_scores(cls, similarity: Floats, same: Mask) -> "Roc":
        bins = np.zeros((2, _BINS), np.int64)
        _count(similarity[same], bins[0])
        _count(similarity[~same], bins[1])
        return cls.from_bins(bins[0], bins[1])

    def at(self, far: float) -> dict[str, Any]:
        """The best TAR within `far`; None where too few pairs could show that FAR."""
        if far * self.different_pairs < 1 - 1e-9:
            return {"far": far, "tar": None, "threshold": None}
        index = np.searchsorted(self.far, far, side="right") - 1
        tar, threshold = float(self.tar[index]), float(self.thresholds[index])
        return {"far": far, "tar": tar, "threshold": threshold}

    def rates(self, thresholds: Floats) -> tuple[Floats, Floats]:
        """The FARs and the TARs at `thresholds`."""
        index = np.searchsorted(-self.thresholds[1:], -thresholds, side="right")
        return self.far[index], self.tar[index]

    def histogram(self) -> dict[str, list[float]]:
        """The shares of each kind of pair between `edges`."""
        low, high = self.thresholds[-1], self.thresholds[1]
        edges = np.linspace(low, high + (high - low) / 1000 + 1e-6, _HISTOGRAM_BARS + 1)
        different, same = (-np.diff(shares) for shares in self.rates(edges))
        columns = {"edges": edges, "same": same, "different": different}
        return {name: values.tolist() for name, values in columns.items()}

    def summary(self, fars: Sequence[float]) -> dict[str, Any]:
        grid = np.geomspace(1 / self.different_pairs, 1, 100)
        shown = np.unique(np.searchsorted(self.far, grid, side="right") - 1)
        area = np.diff(self.far) * (self.tar[1:] + self.tar[:-1]) / 2
        return {
            "same_pairs": self.same_pairs,
            "different_pairs": self.different_pairs,
            "auc": float(area.sum()),
            "tar_at_far": [self.at(far) for far in fars],
            "roc": {"far": self.far[shown].tolist(), "tar": self.tar[shown].tolist()},
        }


class Neighbours:
    """Of one kind of pair: how many fell in each bin, and each row's most similar."""

    def __init__(self, rows: int) -> None:
        self.bins = np.zeros(_BINS, np.int64)
        self.row = np.full(rows, -1)
        self.similarity = np.full(rows, -np.inf, np.float32)

    def add(
        self,
        similarity: Floats,
        first: Labels,
        second: Labels,
        mask: Mask | None = None,
    ) -> None:
        _count(similarity if mask is None else similarity[mask], self.bins)
        if mask is not None:
            similarity = np.where(mask, similarity, -np.inf)
        for axis, rows, others in ((1, first, second), (0, second, first)):
            peaks = similarity.max(axis=axis)
            better = peaks > self.similarity[rows]
            if better.any():
                self.similarity[rows[better]] = peaks[better]
                # Looking for the peaks is much faster than argmax down columns.
                sought = np.expand_dims(np.where(better, peaks, np.nan), axis)
                at = np.divmod(np.flatnonzero(similarity == sought), len(second))
                self.row[rows[at[1 - axis]]] = others[at[axis]]


@dataclass(frozen=True)
class AllPairs:
    same: Neighbours
    different: Neighbours
    roc: Roc

    @property
    def right(self) -> Mask:
        """Whether a row's most similar other row has its class. A tie is a miss."""
        return self.same.similarity > self.different.similarity

    @property
    def rank1(self) -> float:
        """Over the rows whose class has another row."""
        return float(self.right[self.same.row >= 0].mean())


def all_pairs(features: Floats, labels: Labels) -> AllPairs:
    """Compare each row with all the rest, a block at a time."""
    # In class order, most pairs of blocks hold no same-class pair.
    order = np.argsort(labels, kind="stable")
    groups = [order[part] for part in blocks(len(order))]
    same, different = Neighbours(len(labels)), Neighbours(len(labels))
    with progress("comparing", math.comb(len(groups) + 1, 2), "block") as bar:
        for index, first in enumerate(groups):
            left = unit(features[first])
            for second in groups[index:]:
                similarity = left @ unit(features[second]).T
                if labels[first[-1]] < labels[second[0]]:
                    different.add(similarity, first, second)
                else:
                    matches = labels[first, None] == labels[None, second]
                    once = ~np.tri(len(first), dtype=bool) if first is second else True
                    same.add(similarity, first, second, matches & once)
                    different.add(similarity, first, second, ~matches & once)
                bar.update()
    return AllPairs(same, different, Roc.from_bins(same.bins, different.bins))


def lowest_far(labels: Labels) -> float:
    """The least false accept rate that these images can calibrate.

    Pairs from two classes are accepted together, so it is pairs of classes that count.
    """
    sizes = np.unique(labels, return_counts=True)[1]
    different = (len(labels) ** 2 - int(np.square(sizes).sum())) // 2
    return max(2 / math.comb(len(sizes), 2), 10 / different) if different else math.inf


def fold_verdicts(similarity: Floats, same: Mask, folds: Labels) -> Mask:
    """Whether each pair is accepted at the threshold that is best on other folds."""
    accepted = np.empty(len(same), bool)
    for fold in np.unique(folds):
        held = folds == fold
        values, ranks = np.unique(similarity[~held], return_inverse=True)
        # Raising the threshold past a value gains its different-class pairs and
        # loses its same-class ones.
        gains = np.bincount(ranks, np.where(same[~held], -1, 1))
        cuts = np.concatenate([[-np.inf], (values[1:] + values[:-1]) / 2, [np.inf]])
        threshold = cuts[np.append(0, np.cumsum(gains)).argmax()]
        accepted[held] = similarity[held] > threshold
    return accepted


def _count(similarity: Floats, bins: NDArray[np.int64]) -> None:
    distance = np.subtract(1, similarity.ravel(), dtype=np.float32)
    indices = distance.clip(_NEAREST, _FARTHEST, out=distance).view(np.int32)
    indices >>= _SHIFT
    indices -= _FIRST_BIN
    np.add.at(bins, indices, 1)
