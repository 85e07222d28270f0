"""Each ONNX operator that can train, as Caffe layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.interchange.onnx_import import windows
from centerloss.interchange.onnx_import.activations import (
    ACTIVATION,
    recognise_activations,
)
from centerloss.interchange.onnx_import.net import Net, require
from centerloss.interchange.onnx_import.patterns import (
    LAYER_NORM,
    UNIT_LENGTH,
    recognise_patterns,
)
from centerloss.interchange.onnx_import.source import INPUT
from centerloss.interchange.onnx_import.trace import Node, Trace, Untranslatable
from centerloss.nets.layers import is_fixed
from centerloss.nets.weights import Weights


def translate(trace: Trace, image: str, tops: Sequence[str]) -> tuple[Any, Weights]:
    """A net from the blob `image` to `tops`, which hold the outputs as rows."""
    recognise_patterns(trace)
    recognise_activations(trace)
    net = Net(trace)
    net.shapes[image] = trace.shapes[INPUT]
    net.put(INPUT, image)
    for node in trace.nodes:
        try:
            require(node.op in OPERATORS, "")
            OPERATORS[node.op](net, node)
        except Untranslatable as error:
            what = " with ".join(filter(None, [node.op, *error.args]))
            raise Untranslatable(f"{what} ({node.name or node.outputs[0]})") from None
    for tensor, top in zip(trace.outputs, tops, strict=True):
        layer = net.layers[net.add("Flatten", [net.unshaped(net.blob(tensor))])]
        layer.name = layer.top[0] = top
    return net.proto(tops), net.weights


def _move(net: Net, node: Node) -> None:
    """The operators that only move values."""
    if node.op == "Slice":  # A slice of shuffled channels is two layers, and not one.
        net.blob(node.inputs[0], net.channel_axis(node.inputs[0]))
    trace, view = net.trace, net.view(node.inputs[0])
    positions = view.positions
    if node.op == "Transpose":
        positions = positions.transpose(node.settings.get("perm"))
    elif node.op == "Gather":
        indices = trace.setting(node, "indices", 1)
        positions = positions.take(indices, node.settings.get("axis", 0))
    elif node.op == "Slice":
        starts, ends = trace.setting(node, "starts", 1), trace.setting(node, "ends", 2)
        axes = trace.setting(node, "axes", 3, range(len(starts)))
        steps = trace.setting(node, "steps", 4, [1] * len(starts))
        index = [slice(None)] * positions.ndim
        for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
            index[axis] = slice(*bounds)
        positions = positions[tuple(index)]
    elif node.op == "Pad":
        require(not trace.setting(node, "pads", 1).any(), "a border")
    positions = positions.reshape(trace.shapes[node.outputs[0]])
    net.put_view(node.outputs[0], replace(view, positions=positions))


def _activation(net: Net, node: Node) -> None:
    settings, axis = dict(node.settings), net.channel_axis(node.inputs[0])
    top = net.add(settings.pop("type"), [net.blob(node.inputs[0], axis)], **settings)
    net.put(node.outputs[0], top, axis)


def _hard_sigmoid(net: Net, node: Node) -> None:
    """With another slope than PyTorch's."""
    axis, settings = net.channel_axis(node.inputs[0]), node.settings
    line = {"scale": settings.get("alpha", 0.2), "shift": settings.get("beta", 0.5)}
    top = net.add("Power", [net.blob(node.inputs[0], axis)], power_param=line)
    top = net.add("Clip", [top], clip_param={"min": 0, "max": 1})
    net.put(node.outputs[0], top, axis)


def _mish(net: Net, node: Node) -> None:
    x = net.blob(node.inputs[0], axis := net.channel_axis(node.inputs[0]))
    gate = net.add("TanH", [net.add("BNLL", [x])])
    top = net.add("Eltwise", [x, gate], eltwise_param={"operation": "PROD"})
    net.put(node.outputs[0], top, axis)


def _constant(net: Net, name: str, blob: str, axis: int) -> Any:
    """As it meets one image of `blob`: a number, one for each channel, or a map."""
    require(name in net.trace.constants, "computed weights")
    values, shape = net.trace.constants[name], net.shapes[blob]
    require(values.ndim <= len(shape), "a constant that adds axes")
    values = values.reshape((1,) * (len(shape) - values.ndim) + values.shape)
    values = np.moveaxis(values, axis, 1)
    require((values == values[:1]).all(), "a constant for each image")
    if (size := values[0].size) == 1 or size == values.shape[1]:
        return values[0].reshape(() if size == 1 else -1)
    return np.broadcast_to(values[0], shape[1:])


def _arithmetic(net: Net, node: Node) -> None:
    tensors = [name for name in node.inputs if name in net.views]
    if len(node.inputs) == 1:
        return _move(net, node)
    if len(tensors) == len(node.inputs):
        return _combine(net, node)
    require(node.op in ("Add", "Sub", "Mul", "Div"), "a constant")
    (tensor,), output = tensors, node.outputs[0]
    require(net.trace.shapes[tensor] == net.trace.shapes[output], "a larger constant")
    first, axis = node.inputs[0] == tensor, net.channel_axis(tensor)
    x = net.blob(tensor, axis)
    value = _constant(net, node.inputs[first], x, axis)
    scale: Any = np.ones_like(value)
    shift: Any = np.zeros_like(value)
    if node.op == "Div":
        require(first, "a constant numerator")
        scale = 1 / value
    elif node.op == "Mul":
        scale = value
    elif node.op == "Sub":
        scale, shift = (scale, -value) if first else (-scale, value)
    else:
        shift = value
    if not (net.view(tensor).private and _fold(net, x, node.op, scale, shift)):
        x = _affine(net, x, scale, shift, shifts=node.op in ("Add", "Sub"))
    return net.put(output, x, axis)


def _fold(net: Net, blob: str, op: str, scale: Any, shift: Any) -> bool:
    """Make a constant the scale or the bias of the layer before, where it is one."""
    layer, blobs = net.layers.get(blob), net.weights.get(blob)
    if layer is None or blobs is None or is_fixed(layer) or np.ndim(scale) > 1:
        return False
    if layer.type in ("Scale", "LayerNorm"):
        blobs[0] = blobs[0] * scale
    elif layer.type not in ("Convolution", "InnerProduct") or op != "Add":
        return False
    if len(blobs) == 1 and op in ("Add", "Sub"):
        blobs.append(np.zeros(len(blobs[0]), np.float32))
        field = {"InnerProduct": "inner_product"}.get(layer.type, layer.type.lower())
        getattr(layer, f"{field}_param").bias_term = True
    blobs[1:] = [bias * scale + shift for bias in blobs[1:]]
    return True


def _affine(net: Net, x: str, scale: Any, shift: Any, shifts: bool) -> str:
    if not scale.ndim:
        line = {"scale": float(scale), "shift": float(shift)}
        return net.add("Power", [x], power_param=line)
    # Constants on the image itself are its standardization, which must not train.
    fixed = x not in net.learned or scale.ndim > 1
    settings = {"num_axes": scale.ndim, "bias_term": shifts}
    blobs = [scale, shift][: 1 + shifts]
    return net.add("Scale", [x], None, blobs, fixed, scale_param=settings)


def _combine(net: Net, node: Node) -> None:
    shapes, output = net.trace.shapes, node.outputs[0]
    whole = [name for name in node.inputs if shapes[name] == shapes[output]]
    require(whole and node.op != "Div", "two computed inputs")
    axis = net.channel_axis(whole[0])
    blobs = [net.blob(name, axis) for name in whole]
    if len(whole) == len(node.inputs):
        operation = {"Mul": "PROD", "Max": "MAX"}.get(node.op, "SUM")
        settings = {"operation": operation, "coeff": [1, -1] * (node.op == "Sub")}
        top = net.add("Eltwise", blobs, eltwise_param=settings)
    else:  # Squeeze and excitation: a value for each channel of each image.
        require(node.op in ("Mul", "Add"), "inputs of two shapes")
        (other,), shape = set(node.inputs) - set(whole), net.shapes[blobs[0]]
        gate = net.blob(other, axis if len(shapes[other]) == 4 else 1)
        require(net.shapes[gate] == (*shape[:2], 1, 1), "inputs of two shapes")
        kind, bottoms = "Scale" if node.op == "Mul" else "Bias", blobs
        bottoms.append(net.reshaped(gate, shape[:2]))
        from_batch: Any = {f"{kind.lower()}_param": {"axis": 0}}
        top = net.add(kind, bottoms, **from_batch)
    net.put(output, top, axis)


def _weights(net: Net, node: Node) -> list[NDArray[Any]]:
    names = [name for name in node.inputs[1:] if name]
    require(set(names) <= net.trace.constants.keys(), "two computed inputs")
    return [net.trace.constants[name] for name in names]


def linear_map(node: Node, weights: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """A Gemm's or a MatMul's rows, and its bias if it has one."""
    matrix, *bias = weights
    require(matrix.ndim == 2 and not node.settings.get("transA"), "no plain matrix")
    rows = matrix if node.settings.get("transB") else matrix.T
    require(all(b.size in (1, len(rows)) for b in bias), "a bias for each image")
    bias = [np.resize(b, len(rows)) * node.settings.get("beta", 1) for b in bias]
    return [rows * node.settings.get("alpha", 1), *bias]


def _linear(net: Net, node: Node) -> None:
    """On a map with its channels last, this is a 1x1 convolution."""
    blobs = linear_map(node, _weights(net, node))
    count, _, *rest = net.shapes[x := net.blob(node.inputs[0], -1)]
    shape = count, len(blobs[0]), *rest
    settings: dict[str, Any] = {"num_output": shape[1], "bias_term": len(blobs) > 1}
    if rest:
        blobs[0], settings["kernel_size"] = blobs[0][:, :, None, None], [1]
        top = net.add("Convolution", [x], shape, blobs, convolution_param=settings)
    else:
        top = net.add("InnerProduct", [x], shape, blobs, inner_product_param=settings)
    net.put(node.outputs[0], top, -1)


def _batch_norm(net: Net, node: Node) -> None:
    require(not node.settings.get("training_mode"), "the batch's own statistics")
    scale, shift, mean, variance = _weights(net, node)
    x, stored = net.blob(node.inputs[0]), [mean, variance, np.ones(1)]
    settings = {"eps": node.settings.get("epsilon", 1e-5)}
    top = net.add("BatchNorm", [x], None, stored, batch_norm_param=settings)
    net.put(node.outputs[0], _affine(net, top, scale, shift, shifts=True))


def _one_axis(net: Net, node: Node) -> tuple[str, int]:
    """The input of a normalisation, with the axis that it works along as channels."""
    shape = net.trace.shapes[node.inputs[0]]
    axes = node.settings.get("axes") or [node.settings.get("axis", -1) % len(shape)]
    if node.op == "LayerNormalization":
        axes = range(axes[0], len(shape))
    length = math.prod(shape[axis] for axis in axes)
    require(axes[0] and length == shape[axes[0]], "several axes")
    return net.blob(node.inputs[0], axes[0]), axes[0]


def _layer_norm(net: Net, node: Node) -> None:
    require(
        not any(net.readers[x] for x in node.outputs[1:] if x),
        "its statistics as outputs",
    )
    (x, axis), given = _one_axis(net, node), _weights(net, node)
    given += [np.ones(1), np.zeros(1)][len(given) :]
    blobs = [np.resize(values, net.shapes[x][1]) for values in given]
    settings = {"eps": node.settings.get("epsilon", 1e-5)}
    top = net.add("LayerNorm", [x], None, blobs, layer_norm_param=settings)
    net.put(node.outputs[0], top, axis)


def _unit_length(net: Net, node: Node) -> None:
    require(node.settings.get("p", 2) == 2, "another norm than L2")
    (x, axis), settings = _one_axis(net, node), {"eps": node.settings.get("epsilon", 0)}
    net.put(node.outputs[0], net.add("Normalize", [x], normalize_param=settings), axis)


def _softmax(net: Net, node: Node) -> None:
    x, axis = _one_axis(net, node)
    net.put(node.outputs[0], net.add("Softmax", [x]), axis)


def _prelu(net: Net, node: Node) -> None:
    x = net.blob(node.inputs[0], axis := net.channel_axis(node.inputs[0]))
    slopes = _constant(net, node.inputs[1], x, axis)
    require(slopes.ndim < 2, "a slope for each position")
    settings = {"channel_shared": not slopes.ndim}
    top = net.add("PReLU", [x], None, [slopes], prelu_param=settings)
    net.put(node.outputs[0], top, axis)


def _lrn(net: Net, node: Node) -> None:
    given = {"alpha": 1e-4, "beta": 0.75, "bias": 1} | node.settings
    require(given["size"] % 2, "an even size")
    settings = {"local_size": given.pop("size"), "k": given.pop("bias"), **given}
    top = net.add("LRN", [net.blob(node.inputs[0])], lrn_param=settings)
    net.put(node.outputs[0], top)


def _along_channels(net: Net, node: Node) -> int:
    rank = len(net.trace.shapes[node.outputs[0]])
    axis: int = node.settings.get("axis", 0) % rank
    require(axis == net.channel_axis(node.inputs[0]), "another axis than the channels")
    return axis


def _concat(net: Net, node: Node) -> None:
    if len(node.inputs) == 1:
        return _move(net, node)
    axis = _along_channels(net, node)
    blobs = [net.blob(name, axis) for name in node.inputs]
    count, _, *rest = net.shapes[blobs[0]]
    shape = count, net.trace.shapes[node.outputs[0]][axis], *rest
    return net.put(node.outputs[0], net.add("Concat", blobs, shape), axis)


def _split(net: Net, node: Node) -> None:
    axis = _along_channels(net, node)
    points = np.cumsum([net.trace.shapes[name][axis] for name in node.outputs[:-1]])
    tops = net.split(net.blob(node.inputs[0], axis), points.tolist())
    for name, top in zip(node.outputs, tops, strict=True):
        net.put(name, top, axis)


_MOVES = ("Flatten", "Gather", "Pad", "Reshape", "Slice", "Squeeze", "Transpose")
_GLOBAL = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMax", "ReduceMean")
OPERATORS: dict[str, Callable[[Net, Node], None]] = {
    **dict.fromkeys((*_MOVES, "Unsqueeze"), _move),
    **dict.fromkeys(("Add", "Div", "Max", "Mul", "Sub", "Sum"), _arithmetic),
    **dict.fromkeys(_GLOBAL, windows.global_pooling),
    **dict.fromkeys(("AveragePool", "MaxPool"), windows.pooling),
    **dict.fromkeys(("Gemm", "MatMul"), _linear),
    **dict.fromkeys(("LayerNormalization", LAYER_NORM), _layer_norm),
    **dict.fromkeys(("LpNormalization", UNIT_LENGTH), _unit_length),
    ACTIVATION: _activation,
    "BatchNormalization": _batch_norm,
    "Concat": _concat,
    "Conv": windows.convolution,
    "HardSigmoid": _hard_sigmoid,
    "LRN": _lrn,
    "Mish": _mish,
    "PRelu": _prelu,
    "Softmax": _softmax,
    "Split": _split,
}
