"""Scores on classes that the net was trained on, and labels that look wrong."""

import heapq
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from centerloss.metrics.arrays import Floats, Labels, blocks, similarities
from centerloss.metrics.centers import class_means
from centerloss.metrics.tables import ClassTable


def accuracy(chosen: Labels, labels: Labels) -> dict[str, float]:
    """`chosen` has each row's five best classes, best first."""
    right = chosen == labels[:, None]
    return {
        "top1": float(right[:, 0].mean()),
        "top5": float(right.any(axis=1).mean()),
        "balanced": float(_recalls(chosen[:, 0], labels)[1].mean()),
    }


def recalls(
    predicted: Labels, labels: Labels, names: Sequence[str]
) -> dict[str, float]:
    """Of each class that has an image."""
    classes, shares = _recalls(predicted, labels)
    return dict(zip((names[label] for label in classes), shares.tolist(), strict=True))


def _recalls(predicted: Labels, labels: Labels) -> tuple[Labels, Floats]:
    classes, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return classes, np.bincount(which, predicted == labels) / sizes


def confusion(
    predicted: Labels, labels: Labels, names: Sequence[str]
) -> dict[str, dict[str, int]]:
    """The confusion matrix without its zeros: counts by true, then predicted class."""
    codes = labels.astype(np.int64) * len(names) + predicted
    cells, counts = np.unique(codes[predicted >= 0], return_counts=True)
    matrix: dict[str, dict[str, int]] = {}
    for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
        true, guess = divmod(cell, len(names))
        matrix.setdefault(names[true], {})[names[guess]] = count
    return matrix


def most_confused(
    matrix: Mapping[str, Mapping[str, int]], count: int
) -> list[dict[str, Any]]:
    mistakes = (
        {"true": true, "predicted": guess, "count": times}
        for true, row in matrix.items()
        for guess, times in row.items()
        if guess != true
    )
    return heapq.nlargest(count, mistakes, key=itemgetter("count"))


class Doubts(NamedTuple):
    own: Floats  # Each row's similarity to the center of the rest of its class.
    other: Labels  # The nearest other class,
    to_other: Floats  # and the similarity to its center.


def doubt_labels(features: Floats, labels: Labels) -> Doubts:
    """`own` is NaN for a row that is alone in its class."""
    sizes = np.bincount(labels)
    means = class_means(features, labels, len(sizes))
    found = ClassTable(means, "cosine").search(features, without=labels)
    own = np.empty(len(labels), np.float32)
    for part in blocks(len(labels)):
        # Left in, a row would pull a small class's center toward itself.
        rest = means[labels[part]] * sizes[labels[part], None] - features[part]
        own[part] = similarities(features[part], rest)
    own[sizes[labels] < 2] = np.nan
    return Doubts(own, found.rows[:, 0], found.scores[:, 0])
