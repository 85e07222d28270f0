"""A backbone as layer messages, before any data layer or head is joined to it."""

from dataclasses import dataclass
from typing import Any

import caffe
from caffe import layers as L
from centerloss import backbones
from centerloss.backbones.base import Builder
from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.recipe import CUSTOM, Recipe


@dataclass(frozen=True)
class Body:
    """A backbone's layer messages, which lead from the blob `input` to `feature`."""

    layers: list[Any]
    input: str
    feature: str


def build_body(recipe: Recipe, format: ImageFormat) -> Body:
    if recipe.backbone == CUSTOM:
        raise Error("pass the function that builds the custom backbone as `backbone`")
    net = caffe.NetSpec()
    net.data = L.Input()
    if isinstance(recipe.backbone, str):
        backbone = backbones.ALL[recipe.backbone]
        if format.is_vector and not backbone.takes_vectors:
            raise Error(f"{backbone.name} is for images; vectors take --backbone mlp")
        shape = recipe.width, recipe.feature_width, recipe.last_stride
        feature = backbone.add(Builder(net, format.shape[1:], *shape), net.data)
    else:
        feature = recipe.backbone(net, net.data)
    if not isinstance(feature, type(net.data)):
        raise Error(f"the backbone must return its feature's Top, not {feature!r}")
    # NetSpec names blobs only as it writes them, so a last layer asks for this one.
    net[" "] = L.Silence(feature, ntop=0)
    _, *layers, last = net.to_proto().layer
    return Body(layers, "data", last.bottom[0])
