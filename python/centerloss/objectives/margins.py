"""Softmax over scaled cosines, with a margin against the true class."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from centerloss.errors import Error
from centerloss.objectives.base import CLASSIFIER, XAVIER, Head, Settings, Table
from centerloss.objectives.softmax import Softmax


@dataclass(frozen=True)
class CosFace(Softmax):
    """Wang et al., 2018: the true class's cosine, less the margin."""

    name = "cosface"
    title = "CosFace"
    applies_to: ClassVar[str] = "COSINE"

    margin: float = 0.35
    scale: float = 30.0

    def __post_init__(self) -> None:
        if not self.scale or self.margin > 1.5:
            raise Error(f"{self} needs a scale above 0 and a margin of at most 1.5")

    def tables(self, settings: Settings, raw: str, feature: str) -> dict[str, Table]:
        return {CLASSIFIER: Table(CLASSIFIER, feature, "cosine", scale=self.scale)}

    def guessing(self, classes: int) -> float:
        return math.log(classes) + self.scale * self.margin

    def input(self, head: Head) -> Any:
        return head.add("unit", "Normalize", head.feature, coeff=self.scale)

    def rows(self, head: Head) -> dict[str, Any]:
        return {"num_output": head.classes, "unit_rows": True, "weight_filler": XAVIER}

    def all_scores(self, head: Head) -> Any:
        return head.add(CLASSIFIER, "Classifier", self.input(head), **self.rows(head))

    def with_margin(self, head: Head, scores: Any, label: Any) -> Any:
        margin = {"type": self.applies_to, "margin": self.margin, "scale": self.scale}
        return head.add("margin", "Margin", scores, label, **margin)


@dataclass(frozen=True)
class ArcFace(CosFace):
    """Deng et al., 2019: the margin is added to the angle, in radians."""

    name = "arcface"
    title = "ArcFace"
    applies_to = "ANGLE"

    margin: float = 0.25
