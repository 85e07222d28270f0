"""The default: three stages of 3x3 convolutions, and more until the map is small."""

from itertools import count
from typing import Any

from centerloss.backbones.base import XAVIER, Backbone, Builder


class ConvNet(Backbone):
    name = "convnet"

    def add(self, build: Builder, image: Any) -> Any:
        top, (rows, columns) = image, build.image_size
        for stage in count(1):
            channels, pool = build.width << min(stage - 1, 3), f"pool{stage}"
            top = build.convolution(f"conv{stage}", top, channels, 3, filler=XAVIER)
            top = build.relu(f"relu{stage}", build.batch_norm(f"bn{stage}", top))
            if min(rows, columns) == 1:
                break
            if min(rows, columns) > 2 and (rows % 2 or columns % 2):
                top = build.halve(pool, top, round_mode="FLOOR")
                rows, columns = rows // 2, columns // 2
            else:
                top = build.halve(pool, top)
                rows, columns = (rows + 1) // 2, (columns + 1) // 2
            # With a larger map before the feature, SGD overshoots at a smaller lambda.
            if stage >= 3 and channels * rows * columns <= 48 * build.width:
                break
        return build.feature(top if build.feature_width else build.average(top))
