"""What every objective is made of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol

CLASSIFIER, CENTERS = "classifier", "centers"
XAVIER = {"type": "xavier"}


@dataclass(frozen=True)
class Table:
    """Where a caffemodel keeps a row for each class, and how a feature x is scored.

    "dot" is x . row + bias, "cosine" is scale * cos(x, row), and "distance" is
    -|x - row|, where a row of zeros is one that has not started.
    """

    layer: str  # Of the caffemodel; the deploy net need not have it.
    input: str  # The deploy net's blob that holds x.
    scoring: str
    blob: int = 0
    bias: int | None = None  # The blob of the biases.
    scale: float = 1.0


class Settings(Protocol):
    """The fields of a recipe that the objectives read."""

    @property
    def alpha(self) -> float: ...
    @property
    def init(self) -> str: ...
    @property
    def smoothing(self) -> float: ...
    @property
    def neck(self) -> bool: ...
    @property
    def sampled_classes(self) -> int: ...


@dataclass(frozen=True)
class Head:
    """A NetSpec that ends in a feature, for objectives to add their layers to."""

    net: Any
    settings: Settings
    classes: int
    raw: Any  # The Top before the neck.
    feature: Any  # The Top after it, which is `raw` if there is none.
    label: Any | None  # None in a deploy net.
    accuracy: bool = False  # Whether a classifier reports its accuracy.
    testing: bool = False  # Whether the net is never trained.

    def add(self, top: str, kind: str, *bottoms: Any, **settings: Any) -> Any:
        """Add a layer of the type `kind`, named as its top is."""
        from caffe import layers

        self.net[top] = getattr(layers, kind)(*bottoms, **settings)
        return self.net[top]


@dataclass(frozen=True)
class Objective(ABC):
    """One loss. Its fields are the settings that `--loss name:field=value` takes."""

    name: ClassVar[str]
    title: ClassVar[str]
    classifies: ClassVar[bool] = False  # Whether it has the net's one classifier.
    per_class: ClassVar[int] = 0  # The images of each class that it wants in a batch.

    weight: float = 1.0

    @abstractmethod
    def add(self, head: Head) -> None:
        """Add its layers, the last of them with `add_loss`."""

    def deploy(self, head: Head) -> None:  # noqa: B027
        """Add what it leaves in a deploy net."""

    def tables(self, settings: Settings, raw: str, feature: str) -> dict[str, Table]:
        """Its class tables, given the blobs before and after the neck."""
        return {}

    def guessing(self, classes: int) -> float | None:
        """Its value for a net that has learned nothing, if there is one such."""
        return None

    @property
    def top(self) -> str:
        """The blob with its value, and the name of its curve."""
        return f"{self.name}_loss"

    def add_loss(self, head: Head, kind: str, *bottoms: Any, **settings: Any) -> None:
        # Given a bare number, NetSpec may put it inside the layer's own settings.
        head.add(self.top, kind, *bottoms, loss_weight=[self.weight], **settings)

    def changes(self, before: str) -> str:
        """The settings that are not the defaults, each with `before` in front."""
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return "".join(f"{before}{n}={getattr(self, n):.10g}" for n in changed)

    def __str__(self) -> str:
        return self.name + self.changes(":")
