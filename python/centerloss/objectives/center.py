"""Center loss (Wen et al., 2016): each feature's distance to its class's center."""

from dataclasses import dataclass

from centerloss.objectives.base import CENTERS, Head, Objective, Settings, Table


@dataclass(frozen=True)
class Center(Objective):
    name = "center"
    title = "Center"

    def add(self, head: Head) -> None:
        start = "FIRST_BATCH" if head.settings.init == "first_batch" else "FILLER"
        rule = {"num_output": head.classes, "alpha": head.settings.alpha}
        self.add_loss(head, "CenterLoss", head.raw, head.label, init=start, **rule)

    def tables(self, settings: Settings, raw: str, feature: str) -> dict[str, Table]:
        return {CENTERS: Table(self.top, raw, "distance")}
