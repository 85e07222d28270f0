"""Losses on the distances between a batch's features."""

from dataclasses import dataclass

from centerloss.objectives.base import Head, Objective


@dataclass(frozen=True)
class Triplet(Objective):
    """Hermans et al., 2017: each image's farthest positive and nearest negative."""

    name = "triplet"
    title = "Triplet"
    per_class = 4

    margin: float = 0.2
    unit: bool = True  # Whether the features are first brought to length 1.

    def add(self, head: Head) -> None:
        feature, kind = head.raw, self.name.upper()
        if self.unit:
            feature = head.add(f"{self.name}_unit", "Normalize", feature)
        self.add_loss(
            head, "PairLoss", feature, head.label, type=kind, margin=self.margin
        )


@dataclass(frozen=True)
class Contrastive(Triplet):
    """Every positive pair, and the negative pairs that are nearer than the margin."""

    name = "contrastive"
    title = "Contrastive"

    margin: float = 1.0
