"""A deploy net in the layers and fields of Caffe 1.0."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from caffe.proto.caffe_pb2 import LayerParameter as Layer

Shapes = Mapping[str, Sequence[int]]

# What this Caffe has and 1.0 lacks, as far as it can stand in a deploy net.
_NEWER = (
    *("ClampedScale", "Clip", "Flip", "GELU", "GELUTanh", "HardSigmoid", "HardSwish"),
    *("LayerNorm", "Normalize", "ShuffleChannel", "Swish"),
)
# For a pooling's (kernel, stride, pad): the kernel with which an unpadded pooling of
# stride 2 that rounds up gives the size that this one gives when it rounds down.
_SAME_SIZE = {(3, 2, 1): 2, (2, 2, 0): 3}


class NotStock(Exception):
    """Its argument is a layer that Caffe 1.0 cannot compute."""


def stock_layers(layer: Any, shapes: Shapes) -> Iterator[Any]:
    if layer.pooling_param.HasField("round_mode"):
        yield from _pooling(layer)
    elif layer.type == "Normalize":
        yield from _normalize(layer, shapes.get(layer.bottom[0]))
    elif layer.type in _NEWER:
        raise NotStock(layer)
    else:
        yield layer


def _pooling(layer: Any) -> Iterator[Any]:
    """Caffe 1.0 rejects `round_mode`, and OpenCV ignores it.

    They round the size up, which can add a row and a column. A Crop takes those off
    again, to the size of a second pooling that is there for its shape alone.
    """
    pooling, name, top = layer.pooling_param, layer.name, list(layer.top)
    floor = pooling.round_mode == pooling.FLOOR
    pooling.ClearField("round_mode")
    if not floor:
        yield layer
        return
    kernel = _SAME_SIZE.get((pooling.kernel_size, pooling.stride, pooling.pad))
    if kernel is None:
        raise NotStock(layer)
    whole, half = f"{name}_uncropped", f"{name}_size"
    layer.name = layer.top[0] = whole
    yield layer
    sizing: Any = {"kernel_size": kernel, "stride": 2}
    yield _layer(half, "Pooling", layer.bottom, [half], pooling_param=sizing)
    yield _layer(
        name, "Crop", [whole, half], top, crop_param={"axis": 2, "offset": [0]}
    )


def _normalize(layer: Any, shape: Sequence[int] | None) -> Iterator[Any]:
    settings, name = layer.normalize_param, layer.name
    whole_sample = settings.per_sample or (shape and set(shape[2:]) <= {1})
    if not whole_sample or settings.normalize_type != "L2" or len(layer.top) > 1:
        raise NotStock(layer)
    sums, factor = f"{name}_sums", f"{name}_factor"
    squares = {"operation": "SUMSQ", "axis": 1}
    yield _layer(sums, "Reduction", layer.bottom, [sums], reduction_param=squares)
    inverse = settings.coeff**-2
    root = {"power": -0.5, "scale": inverse, "shift": settings.eps * inverse}
    yield _layer(factor, "Power", [sums], [factor], power_param=root)
    bottoms = [layer.bottom[0], factor]
    yield _layer(name, "Scale", bottoms, layer.top, scale_param={"axis": 0})


def _layer(name: str, kind: str, bottom: Any, top: Any, **settings: Any) -> Any:
    return Layer(name=name, type=kind, bottom=bottom, top=top, **settings)
