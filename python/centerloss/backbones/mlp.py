"""Two hidden layers, for plain vectors."""

from collections.abc import Mapping
from typing import Any, ClassVar

from centerloss.backbones.base import XAVIER, Backbone, Builder


class Mlp(Backbone):
    name = "mlp"
    defaults: ClassVar[Mapping[str, Any]] = {"width": 256}
    takes_vectors = True

    def add(self, build: Builder, image: Any) -> Any:
        rows = {"num_output": build.width, "bias_term": False, "weight_filler": XAVIER}
        top = image
        for stage in (1, 2):
            top = build.add(f"hidden{stage}", "InnerProduct", top, **rows)
            top = build.relu(f"relu{stage}", build.batch_norm(f"bn{stage}", top))
        return build.feature(top)
