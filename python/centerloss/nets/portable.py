"""Rewriting a deploy net so that every reader of Caffe models computes the same."""

from typing import Any

from caffe.proto import caffe_pb2
from centerloss.errors import Error

# For a pooling's (kernel, stride, pad): the kernel with which an unpadded pooling of
# stride 2 that rounds up gives the size that this one gives when it rounds down.
_SAME_SIZE = {(3, 2, 1): 2, (2, 2, 0): 3}


def portable(deploy: Any) -> Any:
    """`deploy` without `round_mode`, which Caffe 1.0 rejects and OpenCV ignores.

    They round a pooling's size up, which can add a row and a column. A Crop takes
    those off again, to the size of a second pooling that is there for its shape alone.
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
        kernel = _SAME_SIZE.get((pooling.kernel_size, pooling.stride, pooling.pad))
        if kernel is None:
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
            pooling_param={"kernel_size": kernel, "stride": 2},
        )
        result.layer.add(
            name=original.name,
            type="Crop",
            bottom=[whole, half],
            top=original.top,
            crop_param={"axis": 2, "offset": [0]},
        )
    return result
