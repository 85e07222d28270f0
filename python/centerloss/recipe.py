"""The settings of one training run, and each backbone's defaults."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from centerloss.errors import Error

# Adds layers to a NetSpec, given its image Top, and returns the feature Top.
BackboneFunction = Callable[[Any, Any], Any]

INITS = ("first_batch", "zero")
MIN_STEPS = 300
FARS = (0.01, 0.001, 0.0001)

_RESNET = {
    "width": 64,
    "feature_width": 0,
    "loss_weight": 0.001,
    "epochs": 8,
    "batch_size": 32,
    "rate": 0.01,
    "drop_at": (0.75,),
}
# What differs from the defaults of Recipe, which are those of "convnet".
BACKBONES: dict[str, dict[str, Any]] = {
    "convnet": {},
    "lenet++": {"feature_width": 2, "rate": 0.01, "drop_at": (0.5, 0.8)},
    "resnet18": {**_RESNET, "weights": "timm/resnet18.tv_in1k"},
    "resnet50": {**_RESNET, "weights": "timm/resnet50.tv_in1k"},
}

# What `compare` trains on MNIST-like data unless told otherwise.
DIGITS_RECIPE: dict[str, Any] = {
    "backbone": "lenet++",
    "width": 16,
    "loss_weight": 0.1,
    "steps": 1500,
    "batch_size": 64,
    "drop_at": (0.75,),
}


@dataclass(frozen=True)
class Recipe:
    """What to train and how. `Recipe.create` fills in the backbone's defaults."""

    backbone: str | BackboneFunction = "convnet"
    width: int = 32  # Channels of the first stage.
    feature_width: int = 128  # 0: the backbone's last map, averaged.
    weights: str = "none"  # A run, a weights file or a Hugging Face model name.
    loss_weight: float = 0.03  # Lambda.
    alpha: float = 0.5
    init: str = "first_batch"
    steps: int = 0  # 0: as many as `epochs` take, and at least MIN_STEPS.
    epochs: float = 20
    batch_size: int = 128
    iter_size: int = 1
    rate: float = 0.05
    drop_at: tuple[float, ...] = (2 / 3,)  # Shares of the run; the rate falls tenfold.
    momentum: float = 0.9
    weight_decay: float = 0.0005
    mirror: bool = False
    seed: int = 0

    @classmethod
    def create(cls, **settings: Any) -> "Recipe":
        if unknown := settings.keys() - {field.name for field in fields(cls)}:
            raise Error(f"unknown settings: {', '.join(sorted(unknown))}")
        defaults = BACKBONES.get(settings.get("backbone", cls.backbone), {})
        return cls(**{**defaults, **settings})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if hasattr(value, "tolist"):  # NumPy's numbers, which JSON refuses.
                object.__setattr__(self, name, value.tolist())
        drops = self.drop_at if isinstance(self.drop_at, Iterable) else [self.drop_at]
        object.__setattr__(self, "drop_at", tuple(sorted(drops)))
        object.__setattr__(self, "weights", str(self.weights))
        if isinstance(self.backbone, str) and self.backbone != "custom":
            names = ", ".join(BACKBONES)
            self._require("backbone", self.backbone in BACKBONES, f"one of {names}")
        self._require("init", self.init in INITS, " or ".join(INITS))
        for name, least in (
            ("width", 1),
            ("feature_width", 0),
            ("steps", 0),
            ("batch_size", 1),
            ("iter_size", 1),
            ("seed", 0),
        ):
            value = getattr(self, name)
            valid = isinstance(value, int) and least <= value < 2**31
            self._require(name, valid, f"a whole number from {least} to 2^31 - 1")
        for name in ("rate", "epochs"):
            self._require(name, 0 < getattr(self, name) < math.inf, "above 0")
        for name in ("loss_weight", "weight_decay"):
            self._require(name, 0 <= getattr(self, name) < math.inf, "0 or more")
        self._require("alpha", 0 <= self.alpha <= 1, "from 0 to 1")
        self._require("momentum", 0 <= self.momentum < 1, "at least 0 and below 1")
        shares = all(0 < share <= 1 for share in self.drop_at)
        self._require("drop_at", shares, "shares of the run, above 0 and at most 1")

    def _require(self, name: str, valid: bool, allowed: str) -> None:
        if not valid:
            shown = "lambda (loss_weight)" if name == "loss_weight" else name
            raise Error(f"{shown} is {getattr(self, name)!r}; it must be {allowed}")

    def __str__(self) -> str:
        name = self.to_json()["backbone"]
        return (
            f"{name}, width {self.width}, lambda {self.loss_weight:g}, "
            f"{self.steps:,} steps of {self.batch_size * self.iter_size}"
        )

    def sized_for(self, images: int, replicas: int = 1) -> "Recipe":
        """This recipe with `steps` worked out for a training set of that size."""
        if self.steps:
            return self
        per_step = self.batch_size * self.iter_size * replicas
        return replace(
            self, steps=max(MIN_STEPS, math.ceil(self.epochs * images / per_step))
        )

    def to_json(self) -> dict[str, Any]:
        name = self.backbone if isinstance(self.backbone, str) else "custom"
        return asdict(replace(self, backbone=name)) | {"drop_at": list(self.drop_at)}
