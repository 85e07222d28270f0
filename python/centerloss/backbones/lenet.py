"""LeNet++ (Wen et al., 2016): three stages of two 5x5 convolutions with PReLU."""

from collections.abc import Mapping
from typing import Any, ClassVar

from centerloss.backbones.base import XAVIER, Backbone, Builder


class LeNetPlusPlus(Backbone):
    name = "lenet++"
    defaults: ClassVar[Mapping[str, Any]] = {
        "feature_width": 2,
        "rate": 0.01,
        "drop_at": (0.5, 0.8),
    }

    def add(self, build: Builder, image: Any) -> Any:
        top, shape = image, {"kernel_size": 5, "pad": 2, "weight_filler": XAVIER}
        for stage in (1, 2, 3):
            width = build.width << (stage - 1)
            for name in (f"{stage}a", f"{stage}b"):
                top = build.add(
                    f"conv{name}", "Convolution", top, num_output=width, **shape
                )
                top = build.add(f"prelu{name}", "PReLU", top, in_place=True)
            top = build.halve(f"pool{stage}", top)
        return build.feature(top if build.feature_width else build.average(top))
