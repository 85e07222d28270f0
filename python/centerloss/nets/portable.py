"""Rewriting a deploy net so that every reader of Caffe models computes the same."""

from typing import Any

from caffe.proto import caffe_pb2
from centerloss.errors import Error


def portable(deploy: Any) -> Any:
    """`deploy` without `round_mode`, which Caffe 1.0 rejects and OpenCV ignores.

    They round a pooling's size up, which can add a row and a column. A Crop takes
    those off again, to the size of a 2x2 pooling: half the input, rounded up, which
    is also what ResNet's 3x3 pooling gives when it rounds down.
    """
    result = caffe_pb2.NetParameter(name=deploy.name)
    for original in deploy.layer:
        layer = result.layer.add()
        layer.CopyFrom(original)
        pooling = layer.pooling_param
        if not pooling.HasField("round_mode"):
            continue
        floor = pooling.round_mode == pooling.FLOOR
        pooling.ClearField("round_mode")
        if not floor:
            continue
        if (pooling.kernel_size, pooling.stride, pooling.pad) != (3, 2, 1):
            raise Error(
                f"layer {layer.name} rounds down, which other readers of Caffe models "
                "cannot do; train without its round_mode"
            )
        whole, half = f"{layer.name}_uncropped", f"{layer.name}_size"
        layer.name = layer.top[0] = whole
        result.layer.add(
            name=half,
            type="Pooling",
            bottom=original.bottom,
            top=[half],
            pooling_param={"kernel_size": 2, "stride": 2},
        )
        result.layer.add(
            name=original.name,
            type="Crop",
            bottom=[whole, half],
            top=original.top,
            crop_param={"axis": 2, "offset": [0]},
        )
    return result
