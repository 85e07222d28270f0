"""Scores on classes that the net was trained on, gathered a batch at a time."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Labels = NDArray[np.integer[Any]]


class ClassMoments:
    """Each class's count and feature sum, from which means and scatter follow."""

    def __init__(self, classes: int, width: int) -> None:
        self.counts = np.zeros(classes, np.int64)
        self._sums = np.zeros((classes, width))
        self._squares = 0.0

    def add(self, features: Floats, labels: Labels) -> None:
        wide = features.astype(np.float64)
        np.add.at(self.counts, labels, 1)
        np.add.at(self._sums, labels, wide)
        self._squares += float(np.square(wide).sum())

    def means(self) -> Floats:
        """Zeros for a class that had no rows."""
        return self._sums / np.maximum(self.counts, 1)[:, None]

    def scatter(self) -> float | None:
        """Within-class over between-class sum of squares; None if either is absent."""
        explained = float((self._sums * self.means()).sum())
        overall = float(np.square(self._sums.sum(axis=0)).sum()) / self.counts.sum()
        between = explained - overall
        if between <= 1e-12 * self._squares or self.counts.max() < 2:
            return None
        return float(max(self._squares - explained, 0) / between)


class Ranking:
    """Top-1, top-5 and the mistakes of one way of scoring the classes."""

    def __init__(self) -> None:
        self.rows = self._top5 = 0
        self.mistakes: Counter[tuple[int, int]] = Counter()  # By (true, predicted).

    def add(self, scores: Floats, labels: Labels) -> None:
        own = scores[np.arange(len(labels)), labels][:, None]
        # A tie goes to the lower label, as in argmax; else equal scores would all win.
        earlier = np.arange(scores.shape[1]) < labels[:, None]
        ahead = ((scores > own) | ((scores == own) & earlier)).sum(axis=1)
        self.rows += len(labels)
        self._top5 += int((ahead < 5).sum())
        wrong = ahead > 0
        predicted = scores[wrong].argmax(axis=1)
        self.mistakes.update(
            zip(labels[wrong].tolist(), predicted.tolist(), strict=True)
        )

    def accuracy(self) -> dict[str, float]:
        top1 = self.rows - self.mistakes.total()
        return {"top1": top1 / self.rows, "top5": self._top5 / self.rows}

    def most_confused(self, names: Sequence[str], count: int) -> list[dict[str, Any]]:
        worst = sorted(self.mistakes.items(), key=lambda item: (-item[1], item[0]))
        return [
            {"true": names[true], "predicted": names[predicted], "count": times}
            for (true, predicted), times in worst[:count]
        ]
