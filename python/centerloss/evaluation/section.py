"""One kind of evaluation: its figures, its rows of detail and its worst mistakes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from centerloss.data.source import Source
from centerloss.evaluation.sheets import Sheet
from centerloss.inference.embedded import Embedded
from centerloss.metrics.arrays import Floats, Labels, Mask
from centerloss.metrics.centers import class_means, scatter
from centerloss.plots.features import MAX_CLASSES, Cloud

WORST = 30  # Mistakes on a sheet.
_CLOUD_POINTS = 10_000

Row = dict[str, Any]


@dataclass(frozen=True)
class Section:
    metrics: dict[str, Any]
    rows: Callable[[], Iterable[Row]]  # One for each image, query or pair.
    sheets: dict[str, Sheet]  # By the name of the file.
    cloud: Cloud | None = None


def described(source: Source, row: int) -> Row:
    label = source.labels[row]
    return {
        "image": source.origin(row),
        "class": source.classes[label] if label >= 0 else "",
    }


def rounded(value: Any) -> float:
    return round(float(value), 6)


def worst(wrong: Mask, badness: Floats, count: int = WORST) -> Labels:
    rows = np.flatnonzero(wrong)
    return rows[np.argsort(-badness[rows], kind="stable")[:count]]


def survey(found: Embedded) -> dict[str, Any]:
    return {
        "images": len(found),
        "classes": int(np.count_nonzero(found.source.sizes)),
        "scatter": scatter(found.features, found.source.labels),
    }


def cloud_of(source: Source, features: Floats) -> Cloud:
    """Some features of the first few classes, with their means as the centers."""
    shown = np.flatnonzero(source.sizes)[:MAX_CLASSES]
    groups = [np.flatnonzero(source.labels == label) for label in shown]
    rows = np.sort(np.concatenate([g[: _CLOUD_POINTS // len(shown)] for g in groups]))
    points, labels = features[rows], np.searchsorted(shown, source.labels[rows])
    names = [source.classes[label] for label in shown]
    return Cloud(names, points, labels, class_means(points, labels, len(shown)))
