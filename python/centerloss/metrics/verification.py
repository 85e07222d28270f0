"""Scores on new classes, by the cosine similarity of pairs of features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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

    def at(self, far: float, lowest: float | None = None) -> dict[str, Any]:
        """The best TAR within `far`, or None below the `lowest` rate that the pairs
        support. By default that is the rate of one pair."""
        if not supports(far, lowest or 1 / self.different_pairs):
            return {"far": far, "tar": None, "threshold": None}
        return {"far": far} | self.point(far)

    def point(self, far: float) -> dict[str, float]:
        """The least threshold with a FAR of at most `far` here, and its TAR."""
        index = int(np.searchsorted(self.far, far, side="right")) - 1
        threshold = self.thresholds[index]
        if index + 1 < len(self.far):  # Down to the top of the next bin.
            top = 1 - (1 - self.thresholds[index + 1]) * (1 - 2.0 ** (_SHIFT - 23))
            threshold = min(threshold, top)
        return {"tar": float(self.tar[index]), "threshold": float(threshold)}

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

    def summary(
        self, fars: Sequence[float], lowest: float | None = None
    ) -> dict[str, Any]:
        grid = np.geomspace(1 / self.different_pairs, 1, 100)
        shown = np.unique(np.searchsorted(self.far, grid, side="right") - 1)
        area = np.diff(self.far) * (self.tar[1:] + self.tar[:-1]) / 2
        return {
            "same_pairs": self.same_pairs,
            "different_pairs": self.different_pairs,
            "auc": float(area.sum()),
            "eer": float(np.interp(1, self.far + self.tar, self.far)),
            "tar_at_far": [self.at(far, lowest) for far in fars],
            "lowest_far": lowest,
            "no_false_accept": self.point(0),
            "roc": {"far": self.far[shown].tolist(), "tar": self.tar[shown].tolist()},
        }


class AllPairs(NamedTuple):
    roc: Roc
    impostor: Labels  # Each row's most similar row of a later class, or -1,
    similarity: Floats  # and their similarity.


def all_pairs(features: Floats, labels: Labels) -> AllPairs:
    """Compare each row with all the rest, a block at a time."""
    # In class order, most pairs of blocks hold no same-class pair.
    order = np.argsort(labels, kind="stable")
    groups = [order[part] for part in blocks(len(order))]
    same, different = np.zeros((2, _BINS), np.int64)
    impostor, peaks = np.full(len(order), -1), np.full(len(order), -np.inf, np.float32)
    with progress("comparing", math.comb(len(groups) + 1, 2), "block") as bar:
        for index, first in enumerate(groups):
            left = unit(features[first])
            for second in groups[index:]:
                similarity = left @ unit(features[second]).T
                if labels[first[-1]] < labels[second[0]]:
                    _count(similarity, different)
                else:
                    matches = labels[first, None] == labels[None, second]
                    later = labels[first, None] < labels[None, second]
                    once = ~np.tri(len(first), dtype=bool) if first is second else True
                    _count(similarity[matches & once], same)
                    _count(similarity[later], different)
                    similarity[~later] = -np.inf
                columns = similarity.argmax(axis=1)
                values = similarity[np.arange(len(first)), columns]
                better = values > peaks[first]
                impostor[first[better]] = second[columns[better]]
                peaks[first[better]] = values[better]
                bar.update()
    return AllPairs(Roc.from_bins(same, different), impostor, peaks)


def lowest_far(class_pairs: int, image_pairs: int) -> float:
    """The least false accept rate that so many different-class pairs support.

    Pairs from two classes are accepted together, so pairs of classes count too.
    """
    return min(max(2 / class_pairs, 10 / image_pairs), 1) if image_pairs else 1


def lowest_far_of(labels: Labels) -> float:
    """`lowest_far` for all pairs of these images."""
    sizes = np.unique(labels, return_counts=True)[1]
    different = (len(labels) ** 2 - int(np.square(sizes).sum())) // 2
    return lowest_far(math.comb(len(sizes), 2), different)


def supports(rate: float, lowest: float) -> bool:
    return rate >= lowest * (1 - 1e-9)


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
