"""The class that each record is enrolled under."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.inference.answers import UNKNOWN
from centerloss.metrics.arrays import rows_of


def named(source: Source, name: str | Sequence[str] | None) -> Source:
    """`source` with a class for each record."""
    if not len(source):
        raise Error(f"{source.name} has no image with a class")
    if name is None:
        rows = np.flatnonzero(source.labels < 0)
        names = [Path(source.title(row)).stem for row in rows.tolist()]
    else:
        rows, names = np.arange(len(source)), np.ravel(name).astype(str).tolist()
        if len(names) not in (1, len(source)):
            raise Error(f"there are {len(names):,} names for {len(source):,} images")
    names = [unicodedata.normalize("NFC", text) for text in names]  # As classes are.
    classes = list(dict.fromkeys([*source.classes, *names]))
    labels = source.labels.copy()
    labels[rows] = rows_of(names, classes)
    source = replace(source, classes=classes, labels=labels).compact()
    if "" in source.classes:
        raise Error("an image has no name to be enrolled under; give it one")
    if UNKNOWN in source.classes:
        raise Error(
            f"{UNKNOWN!r} is the answer for strangers; enrol under another name"
        )
    return source
