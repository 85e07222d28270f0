"""Each Caffe layer's inference as ONNX operators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from centerloss.interchange.export.graph import Graph
from centerloss.nets import frozen
from centerloss.nets.layers import Blobs


class Unsupported(Exception):
    """Its argument says what of a layer has no operators here."""


@dataclass(frozen=True)
class Call:
    """A layer, with the graph's names for its bottoms and Caffe's shapes for a row."""

    layer: Any
    blobs: Blobs
    inputs: list[str]
    bottoms: list[Sequence[int]]
    tops: list[Sequence[int]]

    @property
    def shape(self) -> Sequence[int]:
        return self.bottoms[0]

    @property
    def x(self) -> str:
        return self.inputs[0]

    def along(self, values: Any, axis: int = 1) -> Any:
        """`values` shaped to broadcast from `axis` on."""
        rest = len(self.shape) - axis % len(self.shape) - np.ndim(values)
        return np.reshape(
            values, np.shape(values) + (1,) * rest * bool(np.ndim(values))
        )


def _require(supported: object, what: str) -> None:
    if not supported:
        raise Unsupported(what)


def _pair(settings: Any, name: str, default: int) -> list[int]:
    """A setting's height and width, in any of the ways that Caffe takes them."""
    stem = name.removesuffix("_size")
    if stem != "dilation" and any(settings.HasField(stem + s) for s in ("_h", "_w")):
        return [getattr(settings, f"{stem}_h"), getattr(settings, f"{stem}_w")]
    value = getattr(settings, name)
    values = [value] if isinstance(value, int) else list(value) or [default]
    return (values * 2)[:2]


def _convolution(graph: Graph, call: Call) -> str:
    settings = call.layer.convolution_param
    _require(len(call.shape) == 4 and settings.axis == 1, "other than two spatial axes")
    _require(len(call.inputs) == 1, "several bottoms")
    return graph.add(
        "Conv" if call.layer.type == "Convolution" else "ConvTranspose",
        call.x,
        *call.blobs,
        kernel_shape=call.blobs[0].shape[2:],
        strides=_pair(settings, "stride", 1),
        pads=_pair(settings, "pad", 0) * 2,
        dilations=_pair(settings, "dilation", 1),
        group=settings.group,
    )


def _inner_product(graph: Graph, call: Call) -> str:
    settings = call.layer.inner_product_param
    _require(settings.axis % len(call.shape) == 1, f"axis {settings.axis}")
    rows = graph.add("Flatten", call.x)
    return graph.add("Gemm", rows, *call.blobs, transB=int(not settings.transpose))


def _pooling(graph: Graph, call: Call) -> str:
    settings = call.layer.pooling_param
    _require(settings.pool != settings.STOCHASTIC, "STOCHASTIC")
    kind = "MaxPool" if settings.pool == settings.MAX else "AveragePool"
    if settings.global_pooling:
        return graph.add(f"Global{kind}", call.x)
    kernel, stride, pad = (
        np.array(_pair(settings, name, 0)) for name in ("kernel_size", "stride", "pad")
    )
    size, out = np.array(call.shape[2:]), np.array(call.tops[0][2:])
    # Runtimes differ on rounding up, so the last window gets its padding spelled out.
    beyond = np.maximum(0, (out - 1) * stride + kernel - size - pad)
    _require((beyond < kernel).all(), "a window outside the image")
    window = {"kernel_shape": kernel, "strides": stride, "pads": [*pad, *beyond]}
    if kind == "MaxPool":
        return graph.add(kind, call.x, **window)
    mean = graph.add(kind, call.x, count_include_pad=1, **window)
    # Caffe's divisor counts its own padding, and nothing past that.
    ends = (size + 2 * pad).tolist()
    shares = [
        k / np.minimum(k, end - s * np.arange(n))
        for k, s, end, n in zip(kernel, stride, ends, out, strict=True)
    ]
    factor = np.outer(*shares)[None, None]
    return mean if (factor == 1).all() else graph.add("Mul", mean, factor)


def _batch_norm(graph: Graph, call: Call) -> str:
    settings = call.layer.batch_norm_param
    stored = settings.use_global_stats or not settings.HasField("use_global_stats")
    _require(stored, "use_global_stats: false")
    mean, variance, weight = call.blobs
    factor, ones = 1 / weight[0] if weight[0] else 0, np.ones_like(mean)
    statistics = ones, 0 * ones, mean * factor, variance * factor
    return graph.add("BatchNormalization", call.x, *statistics, epsilon=settings.eps)


def _scale(graph: Graph, call: Call) -> str:
    scales = call.layer.type == "Scale"
    axis = (call.layer.scale_param if scales else call.layer.bias_param).axis
    operands: list[Any] = [call.along(blob, axis) for blob in call.blobs]
    if len(call.inputs) > 1:  # As in squeeze and excitation: (N, C) times (N, C, H, W).
        _require(axis == 0, f"a second bottom at axis {axis}")
        shape = [*call.bottoms[1], *[1] * len(call.shape)][1 : len(call.shape)]
        operands.insert(0, graph.add("Reshape", call.inputs[1], [-1, *shape]))
    x = call.x
    for op, operand in zip(["Mul", "Add"][not scales :], operands, strict=False):
        x = graph.add(op, x, operand)
    return x


def _relu(graph: Graph, call: Call) -> str:
    slope = call.layer.relu_param.negative_slope
    return (
        graph.add("LeakyRelu", call.x, alpha=slope)
        if slope
        else graph.add("Relu", call.x)
    )


def _prelu(graph: Graph, call: Call) -> str:
    slopes = np.broadcast_to(call.blobs[0], call.shape[1])
    return graph.add("PRelu", call.x, call.along(slopes))


def _power(graph: Graph, call: Call) -> str:
    settings = call.layer.power_param
    x = graph.add("Add", graph.add("Mul", call.x, settings.scale), settings.shift)
    return x if settings.power == 1 else graph.add("Pow", x, settings.power)


def _swish(graph: Graph, call: Call) -> str:
    beta = call.layer.swish_param.beta
    steep = call.x if beta == 1 else graph.add("Mul", call.x, beta)
    return graph.add("Mul", call.x, graph.add("Sigmoid", steep))


def _hard_sigmoid(graph: Graph, call: Call) -> str:
    return graph.add("HardSigmoid", call.x, alpha=1 / 6, beta=0.5)


def _gelu(graph: Graph, call: Call) -> str:
    """In the order in which PyTorch spells it, which runtimes know and fuse."""
    x = call.x
    if call.layer.type == "GELU":
        step = graph.add("Erf", graph.add("Div", x, math.sqrt(2)))
    else:
        cubic = graph.add(
            "Add", x, graph.add("Mul", graph.add("Pow", x, 3.0), 0.044715)
        )
        step = graph.add("Tanh", graph.add("Mul", cubic, math.sqrt(2 / math.pi)))
    return graph.add("Mul", graph.add("Mul", x, graph.add("Add", step, 1.0)), 0.5)


def _layer_norm(graph: Graph, call: Call) -> str:
    centered = graph.add("Sub", call.x, graph.mean(call.x, [1]))
    variance = graph.mean(graph.add("Mul", centered, centered), [1])
    variance = graph.add("Add", variance, call.layer.layer_norm_param.eps)
    x = graph.add("Div", centered, graph.add("Sqrt", variance))
    scale, bias = map(call.along, call.blobs)
    return graph.add("Add", graph.add("Mul", x, scale), bias)


def _frozen_graph(graph: Graph, call: Call) -> list[str]:
    _require(frozen.is_graph(call.layer), "code of its own")
    return graph.include(onnx.load(frozen.file_of(call.layer)), call.x)


def _eltwise(graph: Graph, call: Call) -> str:
    settings, terms = call.layer.eltwise_param, list(call.inputs)
    for index, coeff in enumerate(settings.coeff):
        if coeff != 1:
            terms[index] = graph.add("Mul", terms[index], coeff)
    ops = {settings.PROD: "Mul", settings.SUM: "Add", settings.MAX: "Max"}
    x, *others = terms
    for other in others:
        x = graph.add(ops[settings.operation], x, other)
    return x


def _axis(settings: Any, old_name: str) -> int:
    return int(getattr(settings, old_name if settings.HasField(old_name) else "axis"))


def _concat(graph: Graph, call: Call) -> str:
    axis = _axis(call.layer.concat_param, "concat_dim")
    return graph.add("Concat", *call.inputs, axis=axis)


def _slice(graph: Graph, call: Call) -> list[str]:
    settings, count = call.layer.slice_param, len(call.layer.top)
    axis = _axis(settings, "slice_dim") % len(call.shape)
    _require(axis or not settings.slice_point, "a slice_point in the batch")
    sizes = [[top[axis] for top in call.tops]] if axis else []
    more = {"num_outputs": count} if graph.opsets[""] >= 18 and not sizes else {}
    return graph.add_many(count, "Split", call.x, *sizes, axis=axis, **more)


def _reshape(graph: Graph, call: Call) -> str:
    if call.tops[0] == call.shape:
        return call.x
    return graph.add("Reshape", call.x, [-1, *call.tops[0][1:]])


def _lrn(graph: Graph, call: Call) -> str:
    settings = call.layer.lrn_param
    _require(settings.norm_region == settings.ACROSS_CHANNELS, "WITHIN_CHANNEL")
    terms = {"alpha": settings.alpha, "beta": settings.beta, "bias": settings.k}
    return graph.add("LRN", call.x, size=settings.local_size, **terms)


def unit_length(graph: Graph, x: str, axes: list[int], eps: float) -> str:
    sums = graph.add("ReduceSum", graph.add("Mul", x, x), axes)
    return graph.add("Div", x, graph.add("Sqrt", graph.add("Add", sums, eps)))


def _normalize(graph: Graph, call: Call) -> str:
    settings = call.layer.normalize_param
    axes = list(range(1, len(call.shape) if settings.per_sample else 2))
    eps = max(settings.eps, 1e-37)  # A zero feature stays zero, as it does in Caffe.
    if settings.normalize_type == "L1":
        sums = graph.add("ReduceSum", graph.add("Abs", call.x), axes)
        eps = eps if settings.HasField("eps") else 1e-6
        x = graph.add("Div", call.x, graph.add("Add", sums, eps))
    else:
        x = unit_length(graph, call.x, axes, eps)
    return x if settings.coeff == 1 else graph.add("Mul", x, settings.coeff)


def _flip(graph: Graph, call: Call) -> str:
    settings, x = call.layer.flip_param, call.x
    for axis, flips in ((2, settings.flip_height), (3, settings.flip_width)):
        if flips:
            x = graph.add("Gather", x, np.arange(call.shape[axis])[::-1], axis=axis)
    return x


def _shuffle_channel(graph: Graph, call: Call) -> str:
    groups, channels = call.layer.shuffle_channel_param.group, call.shape[1]
    apart = [-1, groups, channels // groups, math.prod(call.shape[2:])]
    x = graph.add("Transpose", graph.add("Reshape", call.x, apart), perm=[0, 2, 1, 3])
    return graph.add("Reshape", x, [-1, *call.shape[1:]])


def _same(op: str) -> Callable[[Graph, Call], str]:
    return lambda graph, call: graph.add(op, call.x)


OPERATORS: dict[str, Callable[[Graph, Call], str | list[str]]] = {
    "AbsVal": _same("Abs"),
    "BatchNorm": _batch_norm,
    "Bias": _scale,
    "BNLL": _same("Softplus"),
    "Clip": lambda graph, call: graph.add(
        "Clip", call.x, call.layer.clip_param.min, call.layer.clip_param.max
    ),
    "Concat": _concat,
    "Convolution": _convolution,
    "Deconvolution": _convolution,
    "Dropout": lambda _, call: call.x,
    "Eltwise": _eltwise,
    "ELU": lambda graph, call: graph.add(
        "Elu", call.x, alpha=call.layer.elu_param.alpha
    ),
    "Flatten": _reshape,
    "Flip": _flip,
    "GELU": _gelu,
    "GELUTanh": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda graph, call: graph.add(
        "Mul", call.x, _hard_sigmoid(graph, call)
    ),
    "InnerProduct": _inner_product,
    "LayerNorm": _layer_norm,
    "LRN": _lrn,
    "Normalize": _normalize,
    "Pooling": _pooling,
    "Power": _power,
    "PReLU": _prelu,
    "Python": _frozen_graph,
    "ReLU": _relu,
    "Reshape": _reshape,
    "Scale": _scale,
    "ShuffleChannel": _shuffle_channel,
    "Sigmoid": _same("Sigmoid"),
    "Slice": _slice,
    "Softmax": lambda graph, call: graph.add(
        "Softmax", call.x, axis=call.layer.softmax_param.axis
    ),
    "Split": lambda _, call: [call.x] * len(call.layer.top),
    "Swish": _swish,
    "TanH": _same("Tanh"),
}
