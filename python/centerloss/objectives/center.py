"""Center loss (Wen et al., 2016): each feature's distance to its class's center."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from centerloss.objectives.base import CENTERS, Head, Objective, Table

if TYPE_CHECKING:
    from centerloss.recipe import Recipe


@dataclass(frozen=True)
class Center(Objective):
    name = "center"
    title = "Center"

    def add(self, head: Head) -> None:
        start = "FIRST_BATCH" if head.recipe.init == "first_batch" else "FILLER"
        settings = {"num_output": head.classes, "alpha": head.recipe.alpha}
        self.add_loss(head, "CenterLoss", head.raw, head.label, init=start, **settings)

    def tables(self, recipe: "Recipe", raw: str, feature: str) -> dict[str, Table]:
        return {CENTERS: Table(self.top, raw, "distance")}
