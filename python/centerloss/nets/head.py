"""The joint head: a classifier with softmax loss, and center loss beside it."""

from typing import Any

from caffe import layers as L
from caffe import params as P
from centerloss.nets.backbones import XAVIER
from centerloss.recipe import Recipe

CLASSIFIER = "classifier"
CENTER_LOSS = "center_loss"
SOFTMAX_LOSS = "softmax_loss"
ACCURACY = "accuracy"


def add_joint_head(
    net: Any,
    feature: Any,
    label: Any | None,
    classes: int,
    *,
    loss_weight: float = Recipe.loss_weight,
    alpha: float = Recipe.alpha,
    init: str = Recipe.init,
    accuracy: bool = False,
) -> None:
    """Add `classifier`, `softmax_loss` and `center_loss` to the NetSpec `net`.

    `feature` and `label` are Tops of `net`, and `loss_weight` is lambda. At 0 the
    centers still follow their classes, and the net learns from softmax alone. With
    `label` None, the head is that of a deploy net: `classifier` and `prob`.
    """
    Recipe(loss_weight=loss_weight, alpha=alpha, init=init)  # Checks the ranges.
    scores = net[CLASSIFIER] = L.InnerProduct(
        feature, num_output=classes, weight_filler=XAVIER
    )
    if label is None:
        net.prob = L.Softmax(scores)
        return
    net[SOFTMAX_LOSS] = L.SoftmaxWithLoss(scores, label)
    start = P.CenterLoss.FIRST_BATCH if init == "first_batch" else P.CenterLoss.FILLER
    net[CENTER_LOSS] = L.CenterLoss(
        feature,
        label,
        # Given a bare number, NetSpec would put it inside center_loss_param.
        loss_weight=[loss_weight],
        center_loss_param={"num_output": classes, "alpha": alpha, "init": start},
    )
    if accuracy:
        net[ACCURACY] = L.Accuracy(scores, label)


def feature_layer(proto: Any) -> tuple[str, str]:
    """The names of the last layer that writes the feature, and of its blob."""
    blob = next(layer for layer in proto.layer if layer.name == CLASSIFIER).bottom[0]
    return [layer.name for layer in proto.layer if blob in layer.top][-1], blob
