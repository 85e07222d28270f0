"""Scores on new classes, by the cosine similarity of pairs of features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.metrics.classification import Floats, Labels
from centerloss.report import progress

BLOCK = 1024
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
        bins = np.zeros((2, _BINS), np.int64)
        _count(similarity[same], bins[0])
        _count(similarity[~same], bins[1])
        return cls.from_bins(bins[0], bins[1])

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

    Rank-1 is over the rows whose class has another row, and a tie is a miss.
    `features` may be on disk.
    """
    # In class order, most pairs of blocks hold no same-class pair.
    order = np.argsort(labels, kind="stable")
    blocks = np.split(order, range(BLOCK, len(order), BLOCK))
    same, different = _Tally(len(labels)), _Tally(len(labels))
    with progress("comparing", math.comb(len(blocks) + 1, 2), "block") as bar:
        for index, first in enumerate(blocks):
            left = unit(features[first])
            for second in blocks[index:]:
                similarity = left @ unit(features[second]).T
                if labels[first[-1]] < labels[second[0]]:
                    different.add(similarity, first, second)
                else:
                    matches = labels[first, None] == labels[None, second]
                    once = ~np.tri(len(first), dtype=bool) if first is second else True
                    same.add(similarity, first, second, matches & once)
                    different.add(similarity, first, second, ~matches & once)
                bar.update()
    rank1 = np.mean((same.best > different.best)[np.isfinite(same.best)])
    return float(rank1), Roc.from_bins(same.bins, different.bins)


class _Tally:
    """Of one kind of pair: how many fell in each bin, and each row's most similar."""

    def __init__(self, rows: int) -> None:
        self.bins = np.zeros(_BINS, np.int64)
        self.best = np.full(rows, -np.inf, np.float32)

    def add(
        self,
        similarity: Floats,
        first: Labels,
        second: Labels,
        mask: NDArray[np.bool_] | None = None,
    ) -> None:
        _count(similarity if mask is None else similarity[mask], self.bins)
        if mask is not None:
            similarity = np.where(mask, similarity, -np.inf)
        for rows, axis in ((first, 1), (second, 0)):
            self.best[rows] = np.maximum(self.best[rows], similarity.max(axis=axis))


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


def _count(similarity: Floats, bins: NDArray[np.int64]) -> None:
    distance = np.subtract(1, similarity.ravel(), dtype=np.float32)
    indices = distance.clip(_NEAREST, _FARTHEST, out=distance).view(np.int32)
    indices >>= _SHIFT
    indices -= _FIRST_BIN
    np.add.at(bins, indices, 1)
