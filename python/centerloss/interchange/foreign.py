"""Finding the class tables of a Caffe net that was trained elsewhere."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.interchange.imported import ClassRows
from centerloss.nets.plain import INNER_PRODUCTS, plain, unit_rows
from centerloss.nets.weights import Weights, matrix, read_wiring

_AFTER_SCORES = ("Softmax", "SoftmaxWithLoss", "Accuracy")
_CENTER_LAYERS = ("CenterLoss", "SharedCenterLoss")


def find_classifiers(net: Any, weights: Weights) -> dict[str, ClassRows]:
    """Each linear map that feeds a softmax, with what scales its scores folded in.

    They are listed by the blob that the softmax reads.
    """
    maps: dict[str, ClassRows] = {}
    found = {}
    for original in net.layer:
        before = maps.get(original.bottom[0]) if original.bottom else None
        blobs, after = weights.get(original.name, []), None
        if original.type in _AFTER_SCORES and before:
            found[original.bottom[0]] = before
        elif original.type in INNER_PRODUCTS and blobs:
            layer, blobs = plain(original, [matrix(blobs[0]), *blobs[1:]])
            rows = blobs[0].T if layer.inner_product_param.transpose else blobs[0]
            bias = blobs[1].ravel() if blobs[1:] else np.zeros(len(rows), np.float32)
            after = ClassRows(layer.name, layer.bottom[0], rows, bias)
        elif original.type == "Margin":
            after = before
        elif original.type in ("Scale", "ClampedScale") and before and blobs:
            scale, *shift = (blob.ravel() for blob in plain(original, blobs)[1])
            rows, bias = before.rows * scale[:, None], before.bias * scale + sum(shift)
            after = before._replace(rows=rows, bias=bias)
        for top in original.top:
            maps.pop(top, None)
        if after:
            maps[original.top[0]] = after
    return found


def find_centers(
    layers: Iterable[Any], caffemodel: Path, weights: Weights
) -> list[ClassRows]:
    """A deploy net has no center loss, but its caffemodel may remember one."""
    known = [(layer.name, layer.type, layer.bottom, layer.top) for layer in layers]
    found, split_from = {}, dict[str, str]()
    for name, kind, bottoms, tops in [*read_wiring(caffemodel), *known]:
        if kind == "Split":
            split_from |= dict.fromkeys(tops, bottoms[0])
        elif kind in _CENTER_LAYERS and bottoms and (blobs := weights.get(name)):
            rows = matrix(blobs[0])
            if kind == "SharedCenterLoss":
                rows = unit_rows(rows, 1e-12) * blobs[1].reshape(-1, 1)
            found[name] = ClassRows(name, split_from.get(bottoms[0], bottoms[0]), rows)
    return list(found.values())
