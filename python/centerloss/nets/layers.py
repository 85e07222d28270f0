"""Layer messages that are put into nets which already exist."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe.proto.caffe_pb2 import LayerParameter

Blobs = list[NDArray[Any]]
FIXED = {"lr_mult": 0, "decay_mult": 0}  # The `param` of a blob that never trains.


def free_name(layers: Iterable[Any], name: str) -> str:
    """`name`, lengthened until no layer or blob has it."""
    taken = {n for layer in layers for n in (layer.name, *layer.bottom, *layer.top)}
    while name in taken:
        name += "_"
    return name


def input_layer(top: str, shape: Sequence[int], batch: int = 1) -> Any:
    settings = {"shape": [{"dim": [batch, *shape]}]}
    return LayerParameter(name=top, type="Input", top=[top], input_param=settings)


def channel_map(
    name: str,
    bottom: str,
    top: str,
    matrix: NDArray[Any],
    shift: NDArray[Any] | None = None,
) -> tuple[Any, Blobs]:
    """A fixed 1x1 convolution, `matrix` @ channels + `shift`, and its weights."""
    blobs = [matrix[:, :, None, None], *([] if shift is None else [shift])]
    layer = LayerParameter(name=name, type="Convolution", bottom=[bottom], top=[top])
    layer.MergeFrom(LayerParameter(param=[FIXED] * len(blobs)))
    settings = layer.convolution_param
    settings.num_output, settings.bias_term = len(matrix), shift is not None
    settings.kernel_size.append(1)
    return layer, [np.asarray(blob, np.float32) for blob in blobs]


def is_fixed(layer: Any) -> bool:
    return bool(layer.param) and not layer.param[0].lr_mult
