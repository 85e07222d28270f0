"""The settings that a run takes from its starting weights and its data."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from centerloss import objectives
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.interchange.pretrained import as_run
from centerloss.nets.frozen import holds_graph
from centerloss.recipe import CUSTOM, Recipe
from centerloss.run import Run, is_run
from centerloss.training.start import Start, sample_of

_SHAPE_OF_NET = ("backbone", "width", "feature_width", "last_stride", "neck")
_PRETRAINED_RATE = {"sgd": 0.01, "adam": 0.001}
_FOREIGN = {"optimizer": "adam", "batch_size": 32, "epochs": 8, "drop_at": (0.75,)}
_FROZEN = {"optimizer": "adam", "batch_size": 128, "epochs": 20, "neck": False}
# Lambda times the variance of the starting feature, summed over its values.
_PULL, _FROZEN_PULL = 0.5, 30.0
_HELD_OUT = 0.1
# Fewer held-out images tell nothing, and more images are too many to copy unasked.
_FEWEST_HELD_OUT, _MOST_BYTES = 20, 4e9


def parent_run(weights: PathLike | None) -> Run | None:
    """The run that the setting `weights` names, if it names one."""
    named = weights not in (None, "none") and is_run(str(weights))
    return Run.open(str(weights)) if named else None


@contextmanager
def imported_parent(
    settings: Mapping[str, Any], format: ImageFormat
) -> Iterator[Run | None]:
    """`parent_run`, but an ONNX file or a timm model is made a run for a while."""
    weights, backbone = str(settings.get("weights", "none")), settings.get("backbone")
    with tempfile.TemporaryDirectory() as folder:
        chosen = None if backbone == CUSTOM else backbone
        yield parent_run(weights) or parent_run(
            as_run(weights, chosen, format, Path(folder))
        )


def is_foreign(parent: Run | None) -> bool:
    """Whether the run's net has never trained here, so no recipe is known for it."""
    return parent is not None and (parent.recipe is None or parent.recipe.freeze)


def choose_recipe(
    settings: Mapping[str, Any], format: ImageFormat | None, parent: Run | None
) -> Recipe:
    """Fill in the defaults. Fine-tuning a run takes that run's net."""
    implied: dict[str, Any] = {"backbone": "mlp"} if format and format.is_vector else {}
    if parent and is_foreign(parent):
        freeze = holds_graph(parent.backbone().layer)
        if freeze and settings.get("freeze") is False:
            raise Error(f"the net of {settings['weights']} can only run frozen")
        implied = _FOREIGN | {"backbone": CUSTOM, "freeze": freeze}
    elif parent:
        old = parent.own_recipe
        implied = {name: getattr(old, name) for name in (*_SHAPE_OF_NET, "optimizer")}
        if objectives.uses_lambda(old.loss) and old.loss_weight:
            implied["loss_weight"] = old.loss_weight
        if old.backbone == CUSTOM:
            implied["batch_size"] = old.batch_size
    if Recipe.create(**implied | dict(settings)).freeze:
        implied |= _FROZEN | ({"backbone": CUSTOM, "last_stride": 2} if parent else {})
    recipe = Recipe.create(**implied | dict(settings))
    if recipe.weights == "none":
        return recipe
    implied["rate"] = min(recipe.rate, _PRETRAINED_RATE[recipe.optimizer])
    return Recipe.create(**implied | dict(settings))


def needs_lambda(recipe: Recipe, parent: Run | None) -> bool:
    """Whether no default lambda is known for the starting net's feature."""
    return recipe.freeze or is_foreign(parent)


def lambda_for(recipe: Recipe, start: Start, train: Dataset) -> float:
    """Center loss is a sum of squares, so its weight follows the feature's scale."""
    features = np.concatenate(list(start.features(sample_of(train.source()))))
    if recipe.freeze:  # The head scales the features to a mean variance of 1.
        weight = _FROZEN_PULL / features.shape[1]
    else:
        weight = _PULL / (features.var(axis=0, dtype=float).sum() or 1)
    return float(f"{weight:.1g}")


def share_to_hold_out(recipe: Recipe, parent: Run | None, train: Dataset) -> float:
    """Fine-tuning can spoil a good model, and only held-out images show that."""
    if parent is None or len(train) * train.format.nbytes > _MOST_BYTES:
        return 0
    seen = parent.seen()
    if seen and seen.holds(train.hashes).mean() > 0.5:
        return 0
    if recipe.hold_out_by == "classes":
        classes = round(_HELD_OUT * np.count_nonzero(train.counts))
        held = _HELD_OUT * len(train) * (classes > 1)
    else:
        held = np.round(_HELD_OUT * np.array(train.counts)).sum()
    return _HELD_OUT if held >= _FEWEST_HELD_OUT else 0
