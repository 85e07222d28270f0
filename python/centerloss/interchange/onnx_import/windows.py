"""ONNX's convolutions and poolings as Caffe's, which pad both sides alike."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.interchange.onnx_import.net import Net, require
from centerloss.interchange.onnx_import.trace import Node

Pair = NDArray[np.int64]  # For rows and columns.


def convolution(net: Net, node: Node) -> None:
    require(set(node.inputs[1:]) <= {"", *net.trace.constants}, "computed weights")
    filters, *bias = (net.trace.constants[name] for name in node.inputs[1:] if name)
    require(filters.ndim == 4, "other than two spatial axes")
    dilation = np.array(node.settings.get("dilations", [1, 1]))
    stride, before, after = _steps(
        net, node, (np.array(filters.shape[2:]) - 1) * dilation + 1
    )
    # TensorFlow's nets pad more at the end. Zeros before the filter make up for that.
    pad = np.maximum(before, after)
    require(not ((after - before) % dilation).any(), "uneven padding and a dilation")
    zeros = np.transpose([pad - before, pad - after]) // dilation[:, None]
    filters = np.pad(filters, [(0, 0), (0, 0), *zeros])
    settings = {"num_output": len(filters), "group": node.settings.get("group", 1)}
    settings |= {"bias_term": bool(bias), "kernel_size": _short(filters.shape[2:])}
    settings |= {"stride": _short(stride), "pad": _short(pad)}
    if (dilation > 1).any():
        settings["dilation"] = _short(dilation)
    x, shape = net.blob(node.inputs[0]), net.trace.shapes[node.outputs[0]]
    top = net.add(
        "Convolution", [x], shape, [filters, *bias], convolution_param=settings
    )
    net.put(node.outputs[0], top)


def global_pooling(net: Net, node: Node) -> None:
    tensor = node.inputs[0]
    axis = net.channel_axis(tensor) if node.op.startswith("Reduce") else 1
    x = net.blob(tensor, axis)
    require(len(net.shapes[x]) == 4, "other than two spatial axes")
    if node.op.startswith("Reduce"):
        spatial = sorted({1, 2, 3} - {axis})
        require(net.trace.axes(node) == spatial, "other axes than rows and columns")
    settings = {"pool": "MAX" if "Max" in node.op else "AVE", "global_pooling": True}
    shape = (*net.shapes[x][:2], 1, 1)
    net.put(node.outputs[0], net.add("Pooling", [x], shape, pooling_param=settings))


def pooling(net: Net, node: Node) -> None:
    kernel = np.array(node.settings["kernel_shape"])
    require(len(kernel) == 2, "other than two spatial axes")
    require(max(node.settings.get("dilations", [1])) == 1, "a dilation")
    require(not any(net.readers[x] for x in node.outputs[1:] if x), "its indices")
    stride, pad, after = _steps(net, node, kernel)
    shape = net.trace.shapes[node.outputs[0]]
    size, out = np.array(net.trace.shapes[node.inputs[0]][2:]), np.array(shape[2:])
    if (kernel == size).all() and not (pad + after).any():
        return global_pooling(net, node)
    # Padding at the end alone changes only the number of windows, as rounding up does.
    span = size + 2 * pad - kernel
    sizes = {"FLOOR": span // stride + 1, "CEIL": -(-span // stride) + 1}
    sizes["CEIL"] -= pad.any() & ((sizes["CEIL"] - 1) * stride >= size + pad)
    modes = [mode for mode in sizes if (sizes[mode] == out).all()]
    require(modes and (pad < kernel).all(), "uneven padding")
    rounds_up = node.settings.get("ceil_mode") or (after > pad).any()
    settings: dict[str, Any] = {"pool": "MAX" if node.op == "MaxPool" else "AVE"}
    if modes[-1 if rounds_up else 0] == "FLOOR":
        settings["round_mode"] = "FLOOR"
    for name, pair in (("kernel_size", kernel), ("stride", stride), ("pad", pad)):
        stem, (rows, columns) = name.removesuffix("_size"), pair.tolist()
        apart = {f"{stem}_h": rows, f"{stem}_w": columns}
        settings |= {name: rows} if rows == columns else apart
    top = net.add("Pooling", [net.blob(node.inputs[0])], shape, pooling_param=settings)
    if node.op == "AveragePool":
        # Caffe's divisor counts the padding, and by default ONNX's does not.
        counted = node.settings.get("count_include_pad", 0)
        caffes = _divisors(out, stride, kernel, pad, -pad, size + pad)
        ends = -pad * counted, size + after * counted
        factor = caffes / _divisors(out, stride, kernel, pad, *ends)
        if (factor != 1).any():
            over_map = {"axis": 2, "num_axes": 2}
            top = net.add("Scale", [top], None, [factor], True, scale_param=over_map)
    return net.put(node.outputs[0], top)


def _steps(net: Net, node: Node, extent: Pair) -> tuple[Pair, Pair, Pair]:
    """The strides, and the padding before and after."""
    stride = np.array(node.settings.get("strides", [1, 1]))
    before, after = np.reshape(node.settings.get("pads", [0] * 4), (2, 2))
    if (mode := node.settings.get("auto_pad", b"")).startswith(b"SAME"):
        size, out = (net.trace.shapes[x[0]][2:] for x in (node.inputs, node.outputs))
        total = np.maximum((np.array(out) - 1) * stride + extent - size, 0)
        before = (total + (mode == b"SAME_LOWER")) // 2
        after = total - before
    return stride, before, after


def _divisors(*pairs: Pair) -> Any:
    """How many positions of each window lie between `low` and `high`."""
    counts = []
    for out, stride, kernel, pad, low, high in zip(*pairs, strict=True):
        starts = np.arange(out) * stride - pad
        counts.append(np.minimum(starts + kernel, high) - np.maximum(starts, low))
    return np.outer(*counts)


def _short(pair: Any) -> list[int]:
    rows, columns = map(int, pair)
    return [rows] if rows == columns else [rows, columns]
