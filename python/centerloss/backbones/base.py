"""What every backbone is made of."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from centerloss.errors import Error

Array = Any  # NumPy's, which is too slow to import for `--help`.
XAVIER, MSRA = {"type": "xavier"}, {"type": "msra"}
# At Caffe's default of 0.999 the stored statistics lag a thousand steps behind.
BATCH_NORM = {"eps": 1e-5, "moving_average_fraction": 0.9}


class Pretrained(NamedTuple):
    """Each layer's blobs, and if it is known, the input that they were trained on.

    That is (pixels - `mean`) * `scale`, with colours in the order B, G, R.
    """

    weights: dict[str, list[Array]]
    mean: list[float] | None = None
    scale: float | None = None


@dataclass(frozen=True)
class Builder:
    """A NetSpec that starts with an image, and the settings that shape a backbone."""

    net: Any
    image_size: tuple[int, int]  # Rows and columns.
    width: int
    feature_width: int
    last_stride: int

    def add(self, top: str, kind: str, *bottoms: Any, **settings: Any) -> Any:
        """Add a layer of the type `kind`, named as its top is."""
        from caffe import layers

        self.net[top] = getattr(layers, kind)(*bottoms, **settings)
        return self.net[top]

    def batch_norm(self, name: str, top: Any) -> Any:
        top = self.add(name, "BatchNorm", top, in_place=True, **BATCH_NORM)
        return self.add(f"{name}_scale", "Scale", top, in_place=True, bias_term=True)

    def convolution(
        self,
        name: str,
        top: Any,
        channels: int,
        kernel: int,
        stride: int = 1,
        filler: dict[str, str] = MSRA,
    ) -> Any:
        """One that keeps the map's size at a stride of 1, and has no bias."""
        shape = {"kernel_size": kernel, "stride": stride, "pad": kernel // 2}
        weights = {"bias_term": False, "weight_filler": filler}
        return self.add(
            name, "Convolution", top, num_output=channels, **shape | weights
        )

    def relu(self, name: str, top: Any) -> Any:
        return self.add(name, "ReLU", top, in_place=True)

    def halve(self, name: str, top: Any, **more: Any) -> Any:
        return self.add(
            name, "Pooling", top, pool="MAX", kernel_size=2, stride=2, **more
        )

    def average(self, top: Any) -> Any:
        return self.add("average", "Pooling", top, pool="AVE", global_pooling=True)

    def feature(self, top: Any) -> Any:
        """A linear layer of `feature_width` values; at 0, `top` as it is."""
        if not self.feature_width:
            return self.add("feature", "Flatten", top)
        rows = {"num_output": self.feature_width, "weight_filler": XAVIER}
        return self.add("feature", "InnerProduct", top, **rows)


class Backbone(ABC):
    """One net that `--backbone` can name."""

    name: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}  # Where they differ from Recipe's own.
    strided: ClassVar[bool] = False  # Whether it reads `last_stride`.
    takes_vectors: ClassVar[bool] = False

    @abstractmethod
    def add(self, build: Builder, image: Any) -> Any:
        """Add its layers after the Top `image`, and return the feature's Top."""

    def from_pytorch(
        self,
        tensors: Mapping[str, Array],
        config: Mapping[str, Any],
        channels: int,
    ) -> Pretrained:
        """Its weights, given a .safetensors file's tensors and its config.json."""
        raise Error(f"{self.name} takes no weights from PyTorch; name their --backbone")
