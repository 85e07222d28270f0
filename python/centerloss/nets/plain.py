"""Layers that are a stock layer once their weights are fixed, written as that layer."""

from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.nets.layers import Blobs

INNER_PRODUCTS = (
    *("InnerProduct", "NormalizedInnerProduct"),
    *("MarginInnerProduct", "Classifier"),
)


def plain(layer: Any, blobs: Blobs) -> tuple[Any, Blobs]:
    """A copy of `layer` with its weights, for inference. Fillers are left out."""
    layer = deepcopy(layer)
    if layer.type in INNER_PRODUCTS[1:]:
        if layer.type != "Classifier" or layer.classifier_param.unit_rows:
            blobs = [unit_rows(blobs[0], 1e-12), *blobs[1:]]
        settings = {"num_output": len(blobs[0]), "bias_term": len(blobs) > 1}
        layer = type(layer)(
            name=layer.name,
            type="InnerProduct",
            bottom=layer.bottom[:1],
            top=layer.top[:1],
            inner_product_param=settings | {"axis": layer.inner_product_param.axis},
        )
    elif layer.type == "ClampedScale" and len(layer.bottom) == 1:
        scale, settings = blobs[0], layer.scale_param
        for bound, clamp in (("min_value", np.maximum), ("max_value", np.minimum)):
            if settings.HasField(bound):
                scale = clamp(scale, np.float32(getattr(settings, bound)))
                settings.ClearField(bound)
        layer.type, blobs = "Scale", [scale, *blobs[1:]]
    elif layer.convolution_param.depthwise:
        settings = layer.convolution_param
        settings.group = settings.num_output = len(blobs[0])
        settings.ClearField("depthwise")
    for field, settings in layer.ListFields():
        if field.name.endswith("_param"):
            for inner, _ in settings.ListFields():
                if inner.name.endswith("filler"):
                    settings.ClearField(inner.name)
    return layer, blobs


def unit_rows(rows: NDArray[Any], eps: float) -> NDArray[np.float32]:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows) + np.float32(eps))
    return np.asarray(rows / lengths[:, None], np.float32)
