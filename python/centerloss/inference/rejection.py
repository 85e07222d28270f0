"""When a classifier answers "unknown": a threshold on how sure its answer is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.errors import Error
from centerloss.files import Kind, OutputFolder, read_json, write_json
from centerloss.inference.calibration import read_array
from centerloss.metrics.arrays import Floats
from centerloss.metrics.identification import threshold_keeping
from centerloss.report import log
from centerloss.run import CENTERS, CLASSIFIER, Run

MARKER = "rejection.json"
KIND = Kind("rejection threshold", MARKER)
_RANGES = {"probability": (0, 1), "distance": (0, np.inf), "similarity": (-1, 1)}
_KEYS = ("score", "keep", "computed_on")


@dataclass(frozen=True, eq=False)
class Rejection:
    """An image is unknown unless its `score` is above `threshold`, or for the
    distance, below it."""

    score: str
    keep: float  # The share of the trained classes' images that keep their answer.
    computed_on: dict[str, str]
    known: Floats  # The `sureness` of held-out images of the trained classes.

    @property
    def threshold(self) -> float:
        return self.threshold_keeping(self.keep)

    def threshold_keeping(self, keep: float) -> float:
        check_share(keep)
        return sign(self.score) * threshold_keeping(self.known, keep)

    def save(self, folder: Path) -> None:
        np.save(folder / "known.npy", self.known)
        write_json(folder / MARKER, self.describe(), 3)

    def describe(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in (*_KEYS, "threshold")}

    def __str__(self) -> str:
        return (
            f"{rule_text(self.score, self.threshold)}, which keeps "
            f"{100 * self.keep:g}% of the trained classes' images, from "
            f"{len(self.known):,} in {self.computed_on['data']}"
        )


def sign(score: str) -> int:
    """What makes `score` higher for a surer answer."""
    return -1 if score == "distance" else 1


def sureness(measures: Mapping[str, Floats], score: str) -> Floats:
    """Of each image's best answer."""
    return sign(score) * measures[score][:, 0]


def best_score(run: Run) -> str:
    """The one that told new classes from trained ones best: see docs/evaluation.md."""
    pulled = run.recipe is None or any(
        each.name == "center" and each.weight for each in run.recipe.objectives
    )
    if CENTERS in run.tables and pulled:
        return "distance"
    return "probability" if CLASSIFIER in run.tables else "similarity"


def check_score(score: str, available: Collection[str]) -> None:
    if score not in available:
        raise Error(f"these answers have no {score}; use {' or '.join(available)}")


def rule(
    held: Rejection | None,
    available: Collection[str],
    keep: float | None,
    threshold: float | None,
    score: str | None,
) -> tuple[str, float | None]:
    """The score and the threshold to predict with; None if nothing is unknown."""
    if score and threshold is None:
        raise Error("--score says what --threshold applies to; give both")
    plain = "probability" if "probability" in available else "similarity"
    check_score(score := score or (held.score if held else plain), available)
    if threshold is not None:
        if keep is not None:
            raise Error("give --keep or --threshold, not both")
        low, high = _RANGES[score]
        if not low <= threshold <= high:
            raise Error(
                f"the threshold is {threshold}; a {score} is from {low} to {high}"
            )
    elif keep != 1 and held:
        threshold = held.threshold_keeping(held.keep if keep is None else keep)
    elif keep not in (None, 1):
        raise Error(
            "the model has no threshold for unknown images. Find one with `centerloss "
            f"calibrate RUN DATA --keep {keep}`, on held-out images of its classes"
        )
    if threshold is not None:
        log.info("%s", rule_text(score, threshold))
    return score, threshold


def rule_text(score: str, threshold: float) -> str:
    name = "cosine similarity" if score == "similarity" else score
    side = "less" if sign(score) > 0 else "more"
    return f"Unknown at a {name} of {threshold:.6g} or {side}"


def check_share(keep: float) -> None:
    if not 0 < keep <= 1:
        raise Error(f"the share to keep is {keep}; it must be above 0 and at most 1")


def folder_of(run: Path, digest: str, tables_digest: str) -> Path:
    return run / f"rejection-{digest[:8]}{tables_digest[:8]}"


def any_in(run: Path) -> bool:
    return any(run.glob("rejection-*"))


def find(folder: Path) -> Rejection | None:
    OutputFolder(folder, KIND).recover()
    if not (folder / MARKER).is_file():
        return None
    stored, known = read_json(folder / MARKER, *_KEYS), read_array(folder / "known.npy")
    return Rejection(**{key: stored[key] for key in _KEYS}, known=known)
