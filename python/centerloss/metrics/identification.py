"""Naming the enrolled, and turning strangers away."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from centerloss.metrics.arrays import Floats, Labels
from centerloss.metrics.tables import ClassTable
from centerloss.metrics.verification import supports

STRANGER_RATES = (0.1, 0.01)
KEPT = 0.95  # The share of known images at which false accepts are counted.


def threshold_for(strangers: Floats, rate: float) -> float:
    """The least similarity that no more than `rate` of `strangers` lie above."""
    allowed = int(rate * len(strangers) + 1e-9)
    return float(np.sort(strangers)[::-1][allowed]) if rate < 1 else -np.inf


def lowest_stranger_rate(labels: Labels) -> float:
    """The least rate of accepted strangers that these images support.

    Images of one class are accepted together, so it is the classes that count.
    """
    return min(max(2 / len(np.unique(labels)), 5 / len(labels)), 1)


def open_set(
    features: Floats, labels: Labels, rates: Sequence[float] = STRANGER_RATES
) -> dict[str, Any] | None:
    """Enrol every other class from its first image, and look up all other images.

    At each rate of accepted strangers, `identified` is the share of the enrolled
    classes' images that are accepted under the right name. None if there are none.
    """
    classes, firsts = (values[::2] for values in np.unique(labels, return_index=True))
    found = ClassTable(features[firsts], "cosine").search(features)
    named, scores = classes[found.rows[:, 0]], found.scores[:, 0]
    known = np.isin(labels, classes)
    strangers, their_labels = scores[~known], labels[~known]
    known[firsts] = False
    if not (known.any() and len(strangers)):
        return None

    def at(rate: float) -> dict[str, float | None]:
        if not supports(rate, lowest_stranger_rate(their_labels)):
            return {"strangers_accepted": rate, "identified": None, "threshold": None}
        threshold = threshold_for(strangers, rate)
        share = float(((named == labels) & (scores > threshold))[known].mean())
        return {"strangers_accepted": rate, "identified": share, "threshold": threshold}

    return {
        "enrolled": len(classes),
        "enrolled_images": int(known.sum()),
        "stranger_images": len(strangers),
        "at": [at(rate) for rate in rates],
    }


def threshold_keeping(known: Floats, share: float) -> float:
    """The highest threshold that, on average, `share` of scores like `known` exceed.

    A new score is as likely to fall in any of the gaps that the known ones leave. So
    this is -inf if they are fewer than share / (1 - share).
    """
    refused = int((1 - share) * (len(known) + 1) + 1e-9)
    if not refused:
        return -np.inf
    return float(np.nextafter(np.sort(known)[refused - 1], -np.inf))


def told_apart(known: Floats, unknown: Floats) -> dict[str, float]:
    """How well scores that should be high are told from those that should be low."""
    known, unknown = np.sort(known), np.sort(unknown)
    below = sum(unknown.searchsorted(known, side).mean() for side in ("left", "right"))
    least_kept = known[int((1 - KEPT) * len(known) + 1e-9)]
    return {
        "auroc": float(below / 2 / len(unknown)),
        "false_accepts": float(np.mean(unknown >= least_kept)),
    }
