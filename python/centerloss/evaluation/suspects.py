"""`suspects`: the images that are most likely to have the wrong label."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from centerloss.data.opening import Data, open_data
from centerloss.errors import Error
from centerloss.evaluation.exposure import computed_on
from centerloss.evaluation.sheets import Sheet, Shown
from centerloss.files import Kind, PathLike, replacing, write_csv, write_json
from centerloss.inference.embedded import Embedded
from centerloss.inference.model import Model
from centerloss.metrics.arrays import SIMILARITY, similarities
from centerloss.metrics.classification import doubt_labels
from centerloss.report import log

MARKER = "suspects.json"
KIND = Kind("list of suspects", MARKER)
_SHOWN = 30


class Suspect(NamedTuple):
    image: str
    label: str
    nearest: str  # The other class whose center is most similar.
    to_label: float  # The similarity to the center of the rest of its own class.
    to_nearest: float


def find_suspects(
    model: Model | PathLike,
    data: Data,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    **reading: Any,
) -> list[Suspect]:
    """Every image of `data`, the most doubtful first; with `out`, write files too.

    Doubt is how much nearer an image is to another class's center than to its own.
    """
    model = model if isinstance(model, Model) else Model(model)
    with (
        nullcontext() if out is None else replacing(Path(out), KIND, overwrite) as stage
    ):
        source = open_data(data, model.run.format, **reading).pick("train")
        source = source.select(source.labels >= 0).compact()
        if len(source.classes) < 2 or source.sizes.max() < 2:
            raise Error(f"{source.name} needs two classes or more, one with two images")
        found = model.embedded(source)
        suspects, sheet = _rank(found)
        if stage:
            about = {"similarity": SIMILARITY, "computed_on": computed_on(model, found)}
            write_json(stage / MARKER, about)
            write_csv(stage / "suspects.csv", Suspect._fields, suspects)
            sheet.draw(stage / "suspects.png", model.run.format)
    return suspects


def _rank(found: Embedded) -> tuple[list[Suspect], Sheet]:
    source, names, labels = found.source, found.source.classes, found.source.labels
    own, other, to_other = doubt_labels(found.features, labels)
    if alone := int(np.isnan(own).sum()):
        log.warning("left out %s images that are alone in their class", f"{alone:,}")
    order = np.argsort(own - to_other, kind="stable")[: len(own) - alone]
    suspects = [
        Suspect(
            source.origin(row),
            names[labels[row]],
            names[other[row]],
            round(float(own[row]), 6),
            round(float(to_other[row]), 6),
        )
        for row in order.tolist()
    ]
    groups = [
        [
            Shown(source, row),
            _typical(found, row, labels[row], own[row], True),
            _typical(found, row, other[row], to_other[row], False),
        ]
        for row in order[:_SHOWN]
    ]
    title = (
        "The most doubtful labels: each image, one of its labelled class (blue), and "
        "one of the nearest other class (orange)"
    )
    return suspects, Sheet(title, groups)


def _typical(found: Embedded, row: int, label: int, score: float, own: bool) -> Shown:
    """A typical image of the class, other than `row`."""
    rows = np.setdiff1d(np.flatnonzero(found.source.labels == label), [row])[:1000]
    features = found.features[rows]
    typical = similarities(features, features.mean(axis=0, keepdims=True)).argmax()
    return Shown(found.source, rows[typical], f"center {score:.2f}", own)
