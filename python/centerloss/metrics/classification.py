"""Scores on classes that the net was trained on, and labels that look wrong."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from centerloss.metrics.arrays import Floats, Labels, blocks, similarities
from centerloss.metrics.centers import class_means
from centerloss.metrics.tables import ClassTable


def accuracy(chosen: Labels, labels: Labels) -> dict[str, float]:
    """`chosen` has each row's five best classes, best first."""
    right = chosen == labels[:, None]
    return {"top1": float(right[:, 0].mean()), "top5": float(right.any(axis=1).mean())}


def most_confused(
    predicted: Labels, labels: Labels, names: Sequence[str], count: int
) -> list[dict[str, Any]]:
    wrong = (predicted != labels) & (predicted >= 0)
    mistakes = np.stack([labels[wrong], predicted[wrong]], axis=1)
    pairs, times = np.unique(mistakes, axis=0, return_counts=True)
    return [
        {"true": names[true], "predicted": names[guess], "count": int(times[index])}
        for index in np.argsort(-times, kind="stable")[:count]
        for true, guess in [pairs[index]]
    ]


class Doubts(NamedTuple):
    own: Floats  # Each row's similarity to the center of the rest of its class.
    other: Labels  # The nearest other class,
    to_other: Floats  # and the similarity to its center.


def doubt_labels(features: Floats, labels: Labels) -> Doubts:
    """`own` is NaN for a row that is alone in its class."""
    sizes = np.bincount(labels)
    means = class_means(features, labels, len(sizes))
    found = ClassTable(means, cosine=True).search(features, without=labels)
    own = np.empty(len(labels), np.float32)
    for part in blocks(len(labels)):
        # Left in, a row would pull a small class's center toward itself.
        rest = means[labels[part]] * sizes[labels[part], None] - features[part]
        own[part] = similarities(features[part], rest)
    own[sizes[labels] < 2] = np.nan
    return Doubts(own, found.rows[:, 0], found.scores[:, 0])
