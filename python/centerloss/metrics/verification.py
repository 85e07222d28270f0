"""Scores on new classes, by the cosine similarity of pairs of features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.metrics.classification import Floats, Labels
from centerloss.report import progress

BLOCK = 2048
# Pairs are counted in bins, not kept. A bin is the leading bits of the float32
# distance 1 - cosine, so it is 0.003% wide however close the features lie.
_SHIFT = 8
_NEAREST, _FARTHEST = np.float32(2**-24), np.float32(2)
_FIRST_BIN = int(_NEAREST.view(np.int32)) >> _SHIFT
_BINS = (int(_FARTHEST.view(np.int32)) >> _SHIFT) - _FIRST_BIN + 1


@dataclass(frozen=True)
class Roc:
    """The shares of pairs accepted as the least accepted similarity falls."""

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
            np.append(0.0, np.cumsum(same[used]) / same.sum()),
            int(same.sum()),
            int(different.sum()),
        )

    @classmethod
    def from_scores(cls, similarity: Floats, same: NDArray[np.bool_]) -> "Roc":
        bins = _bins(similarity.astype(np.float32))
        return cls.from_bins(_count(bins[same]), _count(bins[~same]))

    def at(self, far: float) -> dict[str, float | None]:
        """The best TAR within `far`; None where too few pairs could show that FAR."""
        if far * self.different_pairs < 1 - 1e-9:
            return {"far": far, "tar": None, "threshold": None}
        index = np.searchsorted(self.far, far, side="right") - 1
        tar, threshold = float(self.tar[index]), float(self.thresholds[index])
        return {"far": far, "tar": tar, "threshold": threshold}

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


def unit(features: Floats) -> NDArray[np.float32]:
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    return np.asarray(features / np.maximum(norms, 1e-30), np.float32)


def all_pairs(features: Floats, labels: Labels) -> tuple[float, Roc]:
    """Rank-1 and the ROC of each row against all the rest, a block at a time.

    Rank-1 is over the rows whose class has another row. `features` may be on disk.
    """
    rows = len(labels)
    best, nearest = np.full(rows, -np.inf, np.float32), np.zeros(rows, np.int64)
    every, same = np.zeros(_BINS, np.int64), np.zeros(_BINS, np.int64)

    def improve(block: slice, similarity: Floats, others: slice) -> None:
        top = similarity.max(axis=1)
        better = np.flatnonzero(top > best[block])
        best[block][better] = top[better]
        nearest[block][better] = others.start + similarity[better].argmax(axis=1)

    blocks = [slice(start, start + BLOCK) for start in range(0, rows, BLOCK)]
    with progress("comparing", math.comb(len(blocks) + 1, 2), "block") as bar:
        for index, first in enumerate(blocks):
            left = unit(features[first])
            for second in blocks[index:]:
                similarity = left @ unit(features[second]).T
                matches = labels[first, None] == labels[None, second]
                if first is second:
                    np.fill_diagonal(similarity, -np.inf)
                    improve(first, similarity, second)
                    once = np.tri(len(left), k=-1, dtype=bool)
                    similarity, matches = similarity[once], matches[once]
                else:
                    improve(first, similarity, second)
                    improve(second, similarity.T, first)
                bins = _bins(similarity)
                every += _count(bins)
                same += _count(bins[matches])
                bar.update()
    probes = np.bincount(labels)[labels] > 1
    rank1 = float((labels[nearest] == labels)[probes].mean())
    return rank1, Roc.from_bins(same, every - same)


def fold_accuracies(
    similarity: Floats, same: NDArray[np.bool_], folds: Labels
) -> Floats:
    """Each fold's accuracy at the threshold that is best on the other folds."""
    accuracies = []
    for fold in np.unique(folds):
        held = folds == fold
        values, ranks = np.unique(similarity[~held], return_inverse=True)
        # Raising the threshold past a value gains its different-class pairs and
        # loses its same-class ones.
        gains = np.bincount(ranks, np.where(same[~held], -1, 1))
        cuts = np.concatenate([[-np.inf], (values[1:] + values[:-1]) / 2, [np.inf]])
        threshold = cuts[np.append(0, np.cumsum(gains)).argmax()]
        accuracies.append(np.mean((similarity[held] > threshold) == same[held]))
    return np.array(accuracies)


def _bins(similarity: Floats) -> NDArray[np.int32]:
    distance = np.float32(1) - similarity
    bins = distance.clip(_NEAREST, _FARTHEST, out=distance).view(np.int32)
    bins >>= _SHIFT
    bins -= _FIRST_BIN
    return bins


def _count(bins: NDArray[np.int32]) -> NDArray[np.int64]:
    return np.bincount(bins.ravel(), minlength=_BINS)
