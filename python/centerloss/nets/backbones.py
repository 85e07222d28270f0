"""The nets that turn an image into a feature, from stock Caffe layers."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import caffe
from caffe import layers as L
from caffe import params as P
from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.objectives.base import XAVIER
from centerloss.recipe import CUSTOM, Recipe

_MSRA = {"type": "msra"}
# The blocks in each stage, and whether they are bottlenecks.
RESNETS = {"resnet18": ((2, 2, 2, 2), False), "resnet50": ((3, 4, 6, 3), True)}


@dataclass(frozen=True)
class Body:
    """A backbone's layer messages, which lead from the blob `input` to `feature`."""

    layers: list[Any]
    input: str
    feature: str


def build_body(recipe: Recipe, format: ImageFormat) -> Body:
    if recipe.backbone == CUSTOM:
        raise Error("pass the function that builds the custom backbone as `backbone`")
    if format.is_vector and recipe.backbone_name not in ("mlp", CUSTOM):
        raise Error(f"{recipe.backbone} is for images; vectors take --backbone mlp")
    net = caffe.NetSpec()
    net.data = L.Input()
    feature = add_backbone(net, net.data, recipe, format)
    if not isinstance(feature, type(net.data)):
        raise Error(f"the backbone must return its feature's Top, not {feature!r}")
    # NetSpec names blobs only as it writes them, so a last layer asks for this one.
    net[" "] = L.Silence(feature, ntop=0)
    _, *layers, last = net.to_proto().layer
    return Body(layers, "data", last.bottom[0])


def batch_norm(top: Any, **more: Any) -> Any:
    # At Caffe's default of 0.999 the stored statistics lag a thousand steps behind.
    return L.BatchNorm(top, eps=1e-5, moving_average_fraction=0.9, **more)


def add_backbone(net: Any, data: Any, recipe: Recipe, format: ImageFormat) -> Any:
    """Add the recipe's backbone to the NetSpec `net`, and return the feature."""
    if not isinstance(recipe.backbone, str):
        return recipe.backbone(net, data)
    if recipe.backbone == "lenet++":
        top = _lenet_plus_plus(net, data, recipe.width)
    elif recipe.backbone == "convnet":
        top = _convnet(net, data, recipe.width, format)
    elif recipe.backbone == "mlp":
        top = _mlp(net, data, recipe.width)
    else:
        shape = RESNETS[recipe.backbone]
        top = _resnet(net, data, recipe.width, *shape, recipe.last_stride)
    averaged = recipe.backbone in RESNETS or not recipe.feature_width
    if averaged and recipe.backbone != "mlp":
        top = net.average = L.Pooling(top, pool=P.Pooling.AVE, global_pooling=True)
    if recipe.feature_width:
        net.feature = L.InnerProduct(
            top, num_output=recipe.feature_width, weight_filler=XAVIER
        )
    else:
        net.feature = L.Flatten(top)
    return net.feature


def _mlp(net: Any, top: Any, width: int) -> Any:
    """Two hidden layers, for plain vectors."""
    for stage in (1, 2):
        top = net[f"hidden{stage}"] = L.InnerProduct(
            top, num_output=width, bias_term=False, weight_filler=XAVIER
        )
        top = _normalized(net, f"bn{stage}", top)
        top = net[f"relu{stage}"] = L.ReLU(top, in_place=True)
    return top


def _lenet_plus_plus(net: Any, top: Any, width: int) -> Any:
    """Wen et al.'s LeNet++: three stages of two 5x5 convolutions with PReLU."""
    for stage in (1, 2, 3):
        for name in (f"{stage}a", f"{stage}b"):
            top = net[f"conv{name}"] = L.Convolution(
                top,
                num_output=width << (stage - 1),
                kernel_size=5,
                pad=2,
                weight_filler=XAVIER,
            )
            top = net[f"prelu{name}"] = L.PReLU(top, in_place=True)
        top = net[f"pool{stage}"] = _halve(top)
    return top


def _convnet(net: Any, top: Any, width: int, format: ImageFormat) -> Any:
    """Three stages of 3x3 convolutions, and as many more as leave a small map.

    The more values feed the feature, the smaller the lambda at which SGD overshoots.
    """
    rows, columns = format.height, format.width
    for stage in count(1):
        channels = width << min(stage - 1, 3)
        top = _conv_bn(net, f"conv{stage}", f"bn{stage}", top, channels, 3, 1, XAVIER)
        top = net[f"relu{stage}"] = L.ReLU(top, in_place=True)
        if min(rows, columns) == 1:
            return top
        if min(rows, columns) > 2 and (rows % 2 or columns % 2):
            top = _halve(top, round_mode=P.Pooling.FLOOR)
            rows, columns = rows // 2, columns // 2
        else:
            top = _halve(top)
            rows, columns = (rows + 1) // 2, (columns + 1) // 2
        net[f"pool{stage}"] = top
        if stage >= 3 and channels * rows * columns <= 48 * width:
            return top


def _resnet(
    net: Any,
    top: Any,
    width: int,
    blocks: tuple[int, ...],
    bottleneck: bool,
    last_stride: int,
) -> Any:
    """He et al.'s ResNet as PyTorch has it, under its names, so its weights fit."""
    top = _conv_bn(net, "conv1", "bn1", top, width, 7, 2)
    top = net.relu1 = L.ReLU(top, in_place=True)
    top = net.pool1 = L.Pooling(
        top,
        pool=P.Pooling.MAX,
        kernel_size=3,
        stride=2,
        pad=1,
        round_mode=P.Pooling.FLOOR,
    )
    for stage, depth in enumerate(blocks):
        inner = width << stage
        for block in range(depth):
            stride = 1 if block else (1, 2, 2, last_stride)[stage]
            # The stride is on the 3x3 convolution; the first ResNets had it on the 1x1.
            if bottleneck:
                convs = [(inner, 1, 1), (inner, 3, stride), (4 * inner, 1, 1)]
            else:
                convs = [(inner, 3, stride), (inner, 3, 1)]
            project = not block and (bottleneck or stage > 0)
            name = f"layer{stage + 1}_{block}"
            top = _residual_block(net, name, top, convs, stride if project else 0)
    return top


def _residual_block(
    net: Any, name: str, bottom: Any, convs: list[tuple[int, int, int]], project: int
) -> Any:
    """`project` is the stride of the shortcut's convolution, or 0 for none."""
    top = shortcut = bottom
    for i, shape in enumerate(convs, 1):
        top = _conv_bn(net, f"{name}_conv{i}", f"{name}_bn{i}", top, *shape)
        if i < len(convs):
            top = net[f"{name}_relu{i}"] = L.ReLU(top, in_place=True)
    if project:
        conv, norm = f"{name}_downsample_0", f"{name}_downsample_1"
        shortcut = _conv_bn(net, conv, norm, bottom, convs[-1][0], 1, project)
    top = net[name] = L.Eltwise(top, shortcut)
    top = net[f"{name}_relu"] = L.ReLU(top, in_place=True)
    return top


def _conv_bn(
    net: Any,
    conv: str,
    norm: str,
    top: Any,
    channels: int,
    kernel: int,
    stride: int,
    filler: dict[str, str] = _MSRA,
) -> Any:
    top = net[conv] = L.Convolution(
        top,
        num_output=channels,
        kernel_size=kernel,
        stride=stride,
        pad=kernel // 2,
        bias_term=False,
        weight_filler=filler,
    )
    return _normalized(net, norm, top)


def _normalized(net: Any, name: str, top: Any) -> Any:
    top = net[name] = batch_norm(top, in_place=True)
    top = net[f"{name}_scale"] = L.Scale(top, in_place=True, bias_term=True)
    return top


def _halve(top: Any, **more: Any) -> Any:
    return L.Pooling(top, pool=P.Pooling.MAX, kernel_size=2, stride=2, **more)
