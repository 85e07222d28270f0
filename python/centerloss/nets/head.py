"""The head of a net: a neck if there is one, and then each objective's layers."""

from typing import Any

from caffe import layers as L
from centerloss.backbones.base import BATCH_NORM
from centerloss.errors import Error
from centerloss.objectives.base import Head, Table
from centerloss.recipe import Recipe

NECK = "neck"
_SETTINGS = {
    *("loss", "loss_weight", "alpha", "init"),
    *("smoothing", "neck", "sampled_classes"),
}


def add_joint_head(
    net: Any,
    feature: Any,
    label: Any | None,
    classes: int,
    *,
    accuracy: bool = False,
    **settings: Any,
) -> None:
    """Add `classifier`, `softmax_loss` and `center_loss` to the NetSpec `net`.

    `feature` and `label` are Tops of `net`. With `label` None, the head is that of a
    deploy net: `classifier` and `prob`. `settings` are `Recipe`'s `loss`, `alpha`,
    `init`, `smoothing`, `neck`, `sampled_classes` and `loss_weight`, which is lambda.
    At 0 the centers still follow their classes, and the net learns without them.
    """
    if unknown := settings.keys() - _SETTINGS:
        raise Error(f"a head has no setting {', '.join(sorted(unknown))}")
    add_head(net, feature, label, classes, Recipe(**settings), accuracy=accuracy)


def add_head(
    net: Any, raw: Any, label: Any | None, classes: int, recipe: Recipe, **use: bool
) -> None:
    """`use` is `Head`'s `accuracy` and `testing`."""
    feature = raw
    if recipe.neck:  # With no shift, so that the features stay around the origin.
        feature = net[NECK] = L.BatchNorm(raw, **BATCH_NORM)
        feature = net[f"{NECK}_scale"] = L.Scale(feature, in_place=True)
    head = Head(net, recipe, classes, raw, feature, label, **use)
    for objective in recipe.objectives:
        objective.deploy(head) if label is None else objective.add(head)


def describe_head(recipe: Recipe, raw: str) -> tuple[str, dict[str, Table]]:
    """The feature's blob and the class tables, given the backbone's last blob."""
    feature = NECK if recipe.neck else raw
    tables: dict[str, Table] = {}
    for objective in recipe.objectives:
        tables |= objective.tables(recipe, raw, feature)
    return feature, tables
