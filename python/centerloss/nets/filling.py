"""A net with weights from arrays.

Caffe's own loader would parse a file's class tables too, which may be gigabytes.
"""

from pathlib import Path
from typing import Any

from centerloss.errors import Error
from centerloss.nets.loading import make_net
from centerloss.nets.weights import Weights


def check_weights(net: Any, weights: Weights, source: Path) -> None:
    def shapes(blobs: Any) -> list[list[int]]:
        # Old Caffe models pad every shape to four axes.
        return [[length for length in blob.shape if length != 1] for blob in blobs]

    for name, blobs in net.params.items():
        if shapes(blobs) != shapes(weights.get(name, [])):
            raise Error(
                f"{source} holds another net's weights: those of layer {name} are "
                "missing or of another size"
            )


def filled_net(proto: Any, weights: Weights, source: Path) -> Any:
    net = make_net(proto)
    check_weights(net, weights, source)
    for name, blobs in net.params.items():
        for blob, values in zip(blobs, weights[name], strict=True):
            blob.data[...] = values.reshape(blob.data.shape)
    return net
