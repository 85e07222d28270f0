"""Naming the enrolled, and turning strangers away."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from centerloss.metrics.arrays import Floats, Labels
from centerloss.metrics.tables import ClassTable

STRANGER_RATES = (0.1, 0.01)


def threshold_for(strangers: Floats, rate: float) -> float:
    """The least similarity that no more than `rate` of `strangers` lie above."""
    allowed = int(rate * len(strangers) + 1e-9)
    return float(np.sort(strangers)[::-1][allowed]) if rate < 1 else -np.inf


def lowest_stranger_rate(labels: Labels) -> float:
    """The least rate of accepted strangers that these images can calibrate.

    Images of one class are accepted together, so it is the classes that count.
    """
    return max(2 / len(np.unique(labels)), 5 / len(labels))


def open_set(
    features: Floats, labels: Labels, rates: Sequence[float] = STRANGER_RATES
) -> dict[str, Any] | None:
    """Enrol every other class from its first image, and look up all other images.

    At each rate of accepted strangers, `identified` is the share of the enrolled
    classes' images that are accepted under the right name. None if there are none.
    """
    classes, firsts = (values[::2] for values in np.unique(labels, return_index=True))
    found = ClassTable(features[firsts], cosine=True).search(features)
    named, scores = classes[found.rows[:, 0]], found.scores[:, 0]
    known = np.isin(labels, classes)
    strangers = scores[~known]
    known[firsts] = False
    if not (known.any() and len(strangers)):
        return None

    def at(rate: float) -> dict[str, float | None]:
        if rate * len(strangers) < 1 - 1e-9:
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
