"""The nets that training_step.py times, each fed from an Input layer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import caffe
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from centerloss.data.images import ImageFormat
from centerloss.nets.backbones import XAVIER, add_backbone
from centerloss.nets.head import add_joint_head
from centerloss.nets.loading import read_prototxt
from centerloss.recipe import Recipe

Shape = tuple[int, int, int, int]


def _face_backbone(net: Any, top: Any) -> Any:
    """Wen et al.'s face net: 27 convolutions with PReLU, in four residual stages."""

    def convolve(top: Any, name: str, channels: int, pad: int) -> Any:
        top = net[f"conv{name}"] = L.Convolution(
            top, num_output=channels, kernel_size=3, pad=pad, weight_filler=XAVIER
        )
        top = net[f"prelu{name}"] = L.PReLU(top, in_place=True)
        return top

    top = convolve(top, "0", 32, pad=0)
    for stage, blocks in enumerate((1, 2, 5, 3), 1):
        channels = 32 << stage
        top = convolve(top, f"{stage}", channels, pad=0)
        top = net[f"pool{stage}"] = L.Pooling(
            top, pool=P.Pooling.MAX, kernel_size=2, stride=2
        )
        for block in range(blocks):
            branch = convolve(top, f"{stage}_{block}a", channels, pad=1)
            branch = convolve(branch, f"{stage}_{block}b", channels, pad=1)
            top = net[f"sum{stage}_{block}"] = L.Eltwise(top, branch)
    net.feature = L.InnerProduct(top, num_output=512, weight_filler=XAVIER)
    return net.feature


def _input(shape: Shape) -> Any:
    return L.Input(shape=[{"dim": list(shape)}, {"dim": [shape[0]]}], ntop=2)


def build(
    backbone: str | Callable[[Any, Any], Any], shape: Shape, classes: int, **more: Any
) -> Any:
    """The NetParameter of a backbone under softmax loss and center loss."""
    net = caffe.NetSpec()
    net.data, net.label = _input(shape)
    recipe = Recipe.create(backbone=backbone, **more)
    feature = add_backbone(net, net.data, recipe, ImageFormat(*shape[1:]))
    add_joint_head(net, feature, net.label, classes, loss_weight=0.001, init="zero")
    return net.to_proto()


def read(path: Path, shape: Shape) -> Any:
    """A prototxt's training net, with an Input in place of its data layers."""
    layers = read_prototxt(path, caffe_pb2.NetParameter()).layer
    net = caffe.NetSpec()
    net.data, net.label = _input(shape)
    proto = net.to_proto()
    proto.layer.extend(
        layer
        for layer in layers
        if layer.bottom and all(rule.phase == caffe.TRAIN for rule in layer.include)
    )
    return proto


NETS: dict[str, Callable[[], Any]] = {
    "lenet++": lambda: build("lenet++", (128, 1, 28, 28), 10),
    "resnet50": lambda: build("resnet50", (32, 1, 120, 120), 100),
    "face": lambda: build(_face_backbone, (32, 3, 112, 96), 10572),
    "convnet": lambda: build("convnet", (128, 1, 28, 28), 964),
}
