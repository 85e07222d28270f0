"""The settings of one training run: their defaults, limits, help and stored forms."""

import math
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from centerloss import backbones, objectives, upgrade
from centerloss.backbones.base import Backbone
from centerloss.errors import Error
from centerloss.files import PathLike, write_text
from centerloss.objectives.base import Objective

# Adds layers to a NetSpec, given its image Top, and returns the feature Top.
BackboneFunction = Callable[[Any, Any], Any]

CUSTOM = "custom"  # A stored recipe's name for a net that is not in `backbones`.
MIN_STEPS = 300

ADAM_RATE_DIVISOR = 25  # Adam's default rate is the backbone's, over this.


@dataclass(frozen=True)
class Rule:
    """What a setting, or each item of one that is a tuple, may be."""

    kind: type
    text: str
    holds: Callable[[Any], bool] = lambda value: True
    choices: tuple[str, ...] = ()

    def allows(self, value: Any) -> bool:
        kinds = (int, float) if self.kind is float else self.kind
        is_flag = isinstance(value, bool)  # To Python, true is a number too.
        fits = isinstance(value, kinds) and is_flag == (self.kind is bool)
        return fits and self.holds(value)


def _whole(least: int) -> Rule:
    text = f"a whole number from {least} to 2^31 - 1"
    return Rule(int, text, lambda value: least <= value < 2**31)


def _one_of(*choices: str) -> Rule:
    return Rule(str, f"one of {', '.join(choices)}", choices.__contains__, choices)


_TEXT = Rule(str, "text")
_FLAG = Rule(bool, "true or false")
_POSITIVE = Rule(float, "a number above 0", lambda value: 0 < value < math.inf)
_NOT_NEGATIVE = Rule(float, "a number, 0 or more", lambda value: 0 <= value < math.inf)
_BELOW_1 = Rule(float, "a number from 0 to below 1", lambda value: 0 <= value < 1)
_UP_TO_1 = Rule(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
_SHARES = Rule(float, "shares of the run, above 0 and at most 1", lambda v: 0 < v <= 1)
_SPELLINGS = {"color": "colour", "bfloat16": "bf16", "fp32": "float32"}


def _setting(default: Any, rule: Rule, help: str) -> Any:
    """A field whose None stands for the backbone's default, or else for `default`."""
    return field(default=None, metadata={"usual": default, "rule": rule, "help": help})


@dataclass(frozen=True)
class Recipe:
    """What to train and how. Settings that are left out get the backbone's defaults."""

    backbone: str | BackboneFunction = _setting(  # noqa: RUF009
        "convnet", _one_of(*backbones.ALL), "The net. Vectors get mlp."
    )
    width: int = _setting(32, _whole(1), "Channels of the first stage.")
    feature_width: int = _setting(
        128, _whole(0), "Values in a feature; 0 averages the last map."
    )
    weights: str = _setting(
        "none",
        _TEXT,
        "Start from a run, timm/NAME, an .onnx, .caffemodel or .safetensors file, or "
        "none. The first three bring their net, and defaults for fine-tuning.",
    )
    freeze: bool = _setting(
        False, _FLAG, "Keep --weights as they are, and train a linear head on them."
    )
    loss_weight: float = _setting(0.03, _NOT_NEGATIVE, "The weight of center loss.")
    alpha: float = _setting(0.5, _UP_TO_1, "How fast the centers follow their classes.")
    init: str = _setting(
        "first_batch", _one_of("first_batch", "zero"), "Where the centers start."
    )
    steps: int = _setting(0, _whole(0), "Solver steps; 0 goes by --epochs.")
    epochs: float = _setting(
        20, _POSITIVE, f"Passes over the data, in {MIN_STEPS} steps or more."
    )
    batch_size: int = _setting(128, _whole(1), "Images in a batch.")
    iter_size: int = _setting(1, _whole(1), "Batches in a step.")
    rate: float = _setting(
        0.05, _POSITIVE, f"Learning rate; Adam's default is 1/{ADAM_RATE_DIVISOR}."
    )
    drop_at: tuple[float, ...] = _setting(
        (2 / 3,), _SHARES, "Shares of the run where the rate falls tenfold."
    )
    momentum: float = _setting(0.9, _BELOW_1, "SGD's momentum, or Adam's beta 1.")
    weight_decay: float = _setting(0.0005, _NOT_NEGATIVE, "L2 decay of the weights.")
    seed: int = _setting(0, _whole(0), "Of the starting weights and of the batches.")
    loss: str = _setting(
        objectives.DEFAULT,
        _TEXT,
        f"Some of {', '.join(kind.name for kind in objectives.ALL)}, joined by +. "
        "Settings follow a name: cosface:margin=0.2:scale=64:weight=1.",
    )
    smoothing: float = _setting(0.0, _BELOW_1, "Label smoothing.")
    neck: bool = _setting(False, _FLAG, "Put a BatchNorm before the classifier.")
    sampled_classes: int = _setting(
        0, _whole(0), "Classes that a step scores; 0 for all."
    )
    augment: tuple[str, ...] = _setting(
        (),
        _one_of("affine", "crop", "erase", "mirror", "colour"),
        "Random changes: any of affine, crop, erase, mirror and colour.",
    )
    per_class: int = _setting(
        0, _whole(0), "Images of each class in a batch; 0 lets the losses choose."
    )
    shuffle: bool = _setting(True, _FLAG, "Draw a new order for each epoch.")
    optimizer: str = _setting("sgd", _one_of("sgd", "adam"), "The solver's rule.")
    schedule: str = _setting(
        "drops", _one_of("drops", "cosine"), "By --drop-at, or along a cosine to 0."
    )
    warmup: float = _setting(
        0.1,
        _NOT_NEGATIVE,
        "The share of the run, or from 1 up the steps, over which the rate rises.",
    )
    last_stride: int = _setting(
        2, Rule(int, "1 or 2", (1, 2).__contains__), "Of a ResNet's last stage."
    )
    precision: str = _setting(
        "float32", _one_of("float32", "bf16"), "Of activations and their products."
    )
    check_every: int = _setting(
        0, _whole(0), "Steps between scorings of val; 0 for a tenth of the run."
    )
    patience: int = _setting(
        0, _whole(0), "Stop after this many scorings of val with no gain; 0 never does."
    )
    hold_out: float = _setting(0.0, _BELOW_1, "A share of the data to validate on.")
    hold_out_by: str = _setting(
        "images", _one_of("images", "classes"), "What --hold-out sets aside."
    )

    @classmethod
    def create(cls, **settings: Any) -> "Recipe":
        """As the constructor, but an unknown setting is a `centerloss.Error`."""
        if unknown := settings.keys() - {setting.name for setting in fields(cls)}:
            raise Error(f"unknown settings: {', '.join(sorted(unknown))}")
        return cls(**settings)

    @classmethod
    def read(cls, path: PathLike) -> "Recipe":
        return cls.create(**_read_toml(Path(path)))

    def __post_init__(self) -> None:
        given_rate = self.rate
        for setting in fields(self):  # The backbone is the first.
            name, usual = setting.name, setting.metadata["usual"]
            if (value := getattr(self, name)) is None:
                value = self._backbone.defaults.get(name, usual)
            if name != "backbone" or not (callable(value) or value == CUSTOM):
                value = _checked(name, value, usual, setting.metadata["rule"])
            object.__setattr__(self, name, value)
        object.__setattr__(self, "loss", objectives.spell(self.loss))
        if self.optimizer == "adam" and given_rate is None:
            object.__setattr__(self, "rate", self.rate / ADAM_RATE_DIVISOR)
        self._check_together()

    def _check_together(self) -> None:
        if not any(objective.classifies for objective in self.objectives):
            for name in ("smoothing", "neck", "sampled_classes"):
                if getattr(self, name):
                    raise Error(f"{name} is for a classifier, and {self.loss} has none")
        if self.freeze and self.weights == "none":
            raise Error("--freeze keeps the starting weights, so it needs --weights")
        each = self.images_per_class
        if each and (self.batch_size % each or self.batch_size == each):
            raise Error(
                f"batches take {each} images of each class, so batch_size must be "
                f"{2 * each} or a larger multiple of {each}, not {self.batch_size}"
            )
        if each == 1 and any(objective.per_class for objective in self.objectives):
            raise Error(f"{self.loss} compares pairs, so per_class must be 2 or more")
        if self.last_stride != 2 and not self._backbone.strided:
            raise Error(f"last_stride is for a ResNet, not for {self.backbone_name}")

    @property
    def backbone_name(self) -> str:
        return self.backbone if isinstance(self.backbone, str) else CUSTOM

    @property
    def _backbone(self) -> Backbone | type[Backbone]:
        """A custom net has the defaults of the base class."""
        return backbones.ALL.get(self.backbone_name, Backbone)

    @property
    def objectives(self) -> list[Objective]:
        return objectives.for_training(self.loss, self.loss_weight)

    @property
    def images_per_class(self) -> int:
        """In a batch; 0 if batches are drawn without regard to classes."""
        return self.per_class or max(each.per_class for each in self.objectives)

    @property
    def augmentations(self) -> list[str]:
        return list(self.augment)

    @property
    def caches_features(self) -> bool:
        """Whether the solver has only the head, and reads features computed once."""
        return self.freeze and not self.augment

    @property
    def warmup_steps(self) -> int:
        share = self.warmup < 1
        return min(round(self.warmup * (self.steps if share else 1)), self.steps)

    @property
    def steps_between_checks(self) -> int:
        return self.check_every or math.ceil(self.steps / 10)

    def __str__(self) -> str:
        return (
            f"{'frozen ' * self.freeze}{self.backbone_name}, "
            f"{objectives.title(self.loss, self.loss_weight)}, "
            f"{self.steps:,} steps of {self.batch_size * self.iter_size}, "
            f"{'Adam' if self.optimizer == 'adam' else 'SGD'} at {self.rate:g}"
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
        settings = vars(self) | {"backbone": self.backbone_name}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()}

    def write(self, path: PathLike) -> None:
        """Write every setting as a TOML file."""
        import tomli_w

        write_text(Path(path), tomli_w.dumps(self.to_json()))


def with_recipe(
    recipe: Recipe | PathLike | None, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """What `recipe`, or the TOML file of that name, says, with `settings` over it."""
    given = {name: value for name, value in settings.items() if value is not None}
    if recipe is None:
        return given
    under = vars(recipe) if isinstance(recipe, Recipe) else _read_toml(Path(recipe))
    # These would otherwise be overruled by what the recipe says in their place.
    rivals = {"epochs": "steps", "drop_at": "schedule"}
    overruled = {rival for name, rival in rivals.items() if name in given}
    return {k: v for k, v in under.items() if k not in overruled} | given


def _read_toml(path: Path) -> dict[str, Any]:
    """Keys may be spelled as the command's options are."""
    try:
        stored = tomllib.loads(path.read_text("utf-8-sig"))
        if not stored:
            raise Error("it has no settings")
        names = [key.lower().replace("-", "_") for key in stored]
        names = ["loss_weight" if name == "lambda" else name for name in names]
        if twice := [name for name in names if names.count(name) > 1]:
            raise Error(f"it sets {twice[0]} twice")
        settings = upgrade.settings(dict(zip(names, stored.values(), strict=True)))
        Recipe.create(**settings)
    except (ValueError, OSError, RecursionError) as error:
        reason = getattr(error, "strerror", error)
        raise Error(f"cannot use the recipe {path}: {reason}") from error
    return settings


def _checked(name: str, given: Any, usual: Any, rule: Rule) -> Any:
    """`given` in the one form that is stored, if it follows `rule`."""

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):  # NumPy's numbers, which JSON refuses.
            return value.tolist()
        if rule.choices and isinstance(value, str):
            return _SPELLINGS.get(value.lower(), value.lower())
        if rule.kind in (int, float) and isinstance(value, str):  # A quoted number.
            with suppress(ValueError):
                return rule.kind(value)
        if rule.kind is bool and value in (0, 1):
            return bool(value)
        return str(value) if hasattr(value, "__fspath__") else value

    value, many = plain(given), isinstance(usual, tuple)
    if many and isinstance(value, str):
        value = [word for word in re.findall(r"[^,;+\s]+", value) if word != "none"]
    items = list(map(plain, value)) if many and isinstance(value, Iterable) else [value]
    if not all(map(rule.allows, items)):
        shown = "lambda (loss_weight)" if name == "loss_weight" else name
        raise Error(f"{shown} is {given!r}; it must be {rule.text}")
    return tuple(sorted(set(items))) if many else value
