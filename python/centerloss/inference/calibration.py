"""A threshold for one set of weights, and the held-out features that it came from."""

import math
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.errors import Error
from centerloss.files import Kind, read_json, write_json
from centerloss.metrics.arrays import SIMILARITY, Floats, Labels

MARKER = "calibration.json"
KIND = Kind("calibration", MARKER)
FAR = 0.001
_ARRAYS = ("features", "labels", "hashes")


@dataclass(frozen=True, eq=False)
class Calibration:
    """Two images are the same class if their similarity is above `threshold`.

    The features, in random order, stand in for strangers when a gallery needs a
    threshold of its own.
    """

    far: float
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


def find(folder: Path) -> Calibration | None:
    marker = folder / MARKER
    return _read(folder, marker.stat().st_mtime_ns) if marker.is_file() else None


@lru_cache(4)
def _read(folder: Path, written_at: int) -> Calibration:
    keys = [field.name for field in fields(Calibration) if field.name not in _ARRAYS]
    stored = read_json(folder / MARKER, *keys)
    arrays = {name: read_array(folder / f"{name}.npy") for name in _ARRAYS}
    return Calibration(**{key: stored[key] for key in keys}, **arrays)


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


def require_enough(far: float, lowest: float, labels: Labels, name: str) -> None:
    if far < lowest * (1 - 1e-9):
        advice = ""
        if lowest < 1:
            unit = 10.0 ** math.floor(math.log10(lowest))
            advice = (
                f", or pass --far {math.ceil(lowest / unit - 1e-9) * unit:g} or more"
            )
        raise Error(
            f"{name} is too small to calibrate a false accept rate of {far:g}: it has "
            f"{len(labels):,} images of {len(np.unique(labels)):,} classes that were "
            f"not trained on. Calibrate on more classes{advice}"
        )
