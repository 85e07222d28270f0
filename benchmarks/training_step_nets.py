"""The nets that the benchmarks time, each fed from an Input layer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import caffe
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from centerloss.backbones.base import BATCH_NORM
from centerloss.data.images import ImageFormat
from centerloss.nets.body import Body, build_body
from centerloss.nets.loading import read_prototxt
from centerloss.objectives.base import XAVIER
from centerloss.recipe import Recipe

Shape = tuple[int, int, int, int]


def _convolve(top: Any, channels: int, kernel: int = 3, **more: Any) -> Any:
    return L.Convolution(
        top, num_output=channels, kernel_size=kernel, weight_filler=XAVIER, **more
    )


def _bent(top: Any, channels: int, **more: Any) -> Any:
    return L.PReLU(_convolve(top, channels, **more), in_place=True)


def _face_blocks(top: Any, channels: int, blocks: int) -> Any:
    for _ in range(blocks):
        top = L.Eltwise(top, _bent(_bent(top, channels, pad=1), channels, pad=1))
    return top


def _face(net: Any, top: Any) -> Any:
    """Wen et al.'s face net: 27 convolutions with PReLU, in four residual stages."""
    top = _bent(top, 32)
    for stage, blocks in enumerate((1, 2, 5, 3)):
        top = _bent(top, 64 << stage)
        top = L.Pooling(top, pool=P.Pooling.MAX, kernel_size=2, stride=2)
        top = _face_blocks(top, 64 << stage, blocks)
    return L.InnerProduct(top, num_output=512, weight_filler=XAVIER)


def _face64(net: Any, top: Any) -> Any:
    """SphereFace's net of 64 convolutions (Liu et al., 2017)."""
    for stage, blocks in enumerate((3, 8, 16, 3)):
        top = _bent(top, 64 << stage, pad=1, stride=2)
        top = _face_blocks(top, 64 << stage, blocks)
    top = L.Scale(L.BatchNorm(top, **BATCH_NORM), bias_term=True, in_place=True)
    return L.InnerProduct(top, num_output=512, weight_filler=XAVIER)


def _shufflenet(net: Any, top: Any) -> Any:
    """ShuffleNet 1x with three groups (Zhang et al., 2018)."""

    def normalized(top: Any, channels: int, kernel: int, **more: Any) -> Any:
        top = _convolve(top, channels, kernel, pad=kernel // 2, bias_term=False, **more)
        top = L.BatchNorm(top, in_place=True, **BATCH_NORM)
        return L.Scale(top, bias_term=True, in_place=True)

    halve = {"kernel_size": 3, "stride": 2, "pad": 1, "round_mode": P.Pooling.FLOOR}
    top = L.ReLU(normalized(top, 24, 3, stride=2), in_place=True)
    top, width = L.Pooling(top, pool=P.Pooling.MAX, **halve), 24
    for channels in [240] * 4 + [480] * 8 + [960] * 4:
        inner, stride = channels // 4, 1 if channels == width else 2
        branch = normalized(top, inner, 1, group=3 if width > 24 else 1)
        branch = L.ReLU(branch, in_place=True)
        branch = L.ShuffleChannel(branch, shuffle_channel_param={"group": 3})
        branch = normalized(branch, inner, 3, group=inner, stride=stride)
        branch = normalized(branch, channels - width * (stride - 1), 1, group=3)
        if stride == 1:
            top = L.Eltwise(top, branch)
        else:
            top = L.Concat(L.Pooling(top, pool=P.Pooling.AVE, **halve), branch)
        top, width = L.ReLU(top, in_place=True), channels
    return L.Flatten(L.Pooling(top, pool=P.Pooling.AVE, global_pooling=True))


def _fed(shape: Shape) -> Any:
    net = caffe.NetSpec()
    shapes = [{"dim": list(shape)}, {"dim": [shape[0]]}]
    net.data, net.label = L.Input(shape=shapes, ntop=2)
    return net.to_proto()


def build(
    backbone: str | Callable[[Any, Any], Any], shape: Shape, classes: int, **more: Any
) -> Any:
    """A backbone's NetParameter. Its last three layers are the head and the losses."""
    body = build_body(Recipe.create(backbone=backbone, **more), ImageFormat(*shape[1:]))
    return with_head(body, shape, classes)


def with_head(body: Body, shape: Shape, classes: int) -> Any:
    net = _fed(shape)
    net.layer.extend(body.layers)

    def add(name: str, kind: str, *bottoms: str, **fields: Any) -> None:
        net.layer.add(name=name, type=kind, bottom=bottoms, top=[name], **fields)

    rows = {"num_output": classes}
    scores = rows | {"weight_filler": XAVIER}
    add("classifier", "InnerProduct", body.feature, inner_product_param=scores)
    add("softmax_loss", "SoftmaxWithLoss", "classifier", "label")
    centers = {"center_loss_param": rows, "loss_weight": [0.001]}
    add("center_loss", "CenterLoss", body.feature, "label", **centers)
    return net


def read(path: Path, shape: Shape) -> Any:
    """A prototxt's training net, with an Input in place of its data layers."""
    layers = read_prototxt(path, caffe_pb2.NetParameter()).layer
    proto = _fed(shape)
    proto.layer.extend(
        layer
        for layer in layers
        if layer.bottom and all(rule.phase == caffe.TRAIN for rule in layer.include)
    )
    return proto


NETS: dict[str, Callable[[], Any]] = {
    "lenet++": lambda: build("lenet++", (128, 1, 28, 28), 10),
    "resnet50": lambda: build("resnet50", (32, 1, 120, 120), 100),
    "face": lambda: build(_face, (32, 3, 112, 96), 10572),
    "convnet": lambda: build("convnet", (128, 1, 28, 28), 964),
    "shufflenet": lambda: build(_shufflenet, (32, 3, 112, 112), 1000),
    "face64": lambda: build(_face64, (16, 3, 112, 96), 10572),
    "resnet50-256": lambda: build("resnet50", (256, 3, 112, 112), 10572),
}
