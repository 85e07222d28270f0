"""A threshold for one set of weights, and the held-out features that it came from."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.errors import Error
from centerloss.files import Kind, OutputFolder, read_json, write_json
from centerloss.metrics.arrays import SIMILARITY, Floats, Labels
from centerloss.metrics.verification import supports
from centerloss.report import log

MARKER = "calibration.json"
KIND = Kind("calibration", MARKER)
FAR = 0.001
_KEYS = ("far", "threshold", "tar", "computed_on", "classes")
_ARRAYS = ("features", "labels", "hashes")


@dataclass(frozen=True, eq=False)
class Calibration:
    """Two images are the same class if their similarity is above `threshold`.

    The features, in random order, stand in for strangers when a gallery needs a
    threshold of its own.
    """

    far: float  # The rate that was asked for, or the lowest that the data supports.
    threshold: float
    tar: float | None  # None if no class had two images.
    computed_on: dict[str, str]
    classes: list[str]
    features: Floats
    labels: Labels
    hashes: Labels

    def save(self, folder: Path) -> None:
        for name in _ARRAYS:
            np.save(folder / f"{name}.npy", getattr(self, name))
        write_json(folder / MARKER, self.describe() | {"classes": self.classes}, 2)

    def describe(self) -> dict[str, Any]:
        return {
            "similarity": SIMILARITY,
            "threshold": self.threshold,
            "far": self.far,
            "tar": self.tar,
            "computed_on": self.computed_on,
        }

    def __str__(self) -> str:
        tar = "" if self.tar is None else f" and TAR {self.tar:.2%}"
        return (
            f"Same above a cosine similarity of {self.threshold:.4f}: FAR "
            f"{self.far:.2g}{tar}, from {len(self.labels):,} images of "
            f"{len(np.unique(self.labels)):,} classes in {self.computed_on['data']}"
        )


def find(folder: Path) -> Calibration | None:
    OutputFolder(folder, KIND).recover()
    marker = folder / MARKER
    return _read(folder, marker.stat().st_mtime_ns) if marker.is_file() else None


@lru_cache(4)
def _read(folder: Path, written_at: int) -> Calibration:
    stored = read_json(folder / MARKER, *_KEYS)
    arrays = {name: read_array(folder / f"{name}.npy") for name in _ARRAYS}
    return Calibration(**{key: stored[key] for key in _KEYS}, **arrays)


def read_array(path: Path) -> Any:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError) as error:
        raise Error(f"{path} is damaged") from error


def folder_of(run: Path, digest: str) -> Path:
    return run / f"calibration-{digest[:8]}"


def missing(run: Path, alternative: str) -> Error:
    return Error(
        f"{run} has no threshold for these weights. Find one with `centerloss "
        f"calibrate {run} DATA`, on classes that were not trained on, or {alternative}"
    )


def check_rate(far: float) -> None:
    if not 0 < far <= 1:
        raise Error(f"a false accept rate of {far} is not above 0 and at most 1")


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not -1 <= threshold <= 1:
        raise Error(f"the threshold is {threshold}; a cosine must be from -1 to 1")


def rate_to_allow(far: float, lowest: float) -> float:
    """The share of false accepts to allow in data that supports no rate below
    `lowest`. That much is the data's own uncertainty, so it is kept in hand."""
    return far if far == 1 else max(far - lowest, 0)


def note_if_unsupported(
    far: float, lowest: float, labels: Labels, name: str, use: str
) -> None:
    if not supports(far, lowest):
        log.warning(
            "%s has %s images of %s classes, too few to promise a false accept rate of "
            "%g for %s. The threshold is the strictest that they give, which supports "
            "a rate of %.2g. For a lower one, calibrate on more classes",
            *(name, f"{len(labels):,}", f"{len(np.unique(labels)):,}"),
            *(far, use, lowest),
        )
