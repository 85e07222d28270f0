"""A net with weights from arrays.

Caffe's own loader would parse a file's class tables too, which may be gigabytes.
"""

from collections.abc import Iterable
from typing import Any

from centerloss.errors import Error
from centerloss.nets.layers import Blobs
from centerloss.nets.loading import make_net
from centerloss.nets.weights import Weights, sizes


def check_weights(net: Any, weights: Weights, source: object) -> None:
    for name, blobs in net.params.items():
        if sizes(blobs) != sizes(weights.get(name, [])):
            raise Error(
                f"{source} holds another net's weights: those of layer {name} are "
                "missing or of another size"
            )


def filled_net(proto: Any, weights: Weights, source: object) -> Any:
    net = make_net(proto)
    check_weights(net, weights, source)
    for name, blobs in net.params.items():
        fill(blobs, weights[name])
    return net


def fill(blobs: Iterable[Any], arrays: Blobs) -> None:
    for blob, values in zip(blobs, arrays, strict=True):
        blob.data[...] = values.reshape(tuple(blob.shape))
