"""Recognising the normalisations and the padding that exporters spell out."""

from typing import Any

import numpy as np

from centerloss.interchange.onnx_import.trace import Node, Trace

LAYER_NORM, UNIT_LENGTH = "PlainLayerNorm", "UnitLength"
# An operator with patterns for its inputs, a name to bind a tensor to, or a number.
Pattern = tuple[Any, ...] | str | float

_CENTERED = ("Sub", "x", ("ReduceMean", "x"))
_SPREADS = [
    ("Sqrt", ("Add", ("ReduceMean", square), "eps"))
    for square in (("Pow", _CENTERED, 2), ("Mul", _CENTERED, _CENTERED))
]
_LENGTHS = [("ReduceL2", "x"), ("Clip", ("ReduceL2", "x"), "floor")]
_PATTERNS: list[tuple[str, Pattern]] = [
    *((LAYER_NORM, ("Div", _CENTERED, spread)) for spread in _SPREADS),
    *((UNIT_LENGTH, ("Div", "x", length)) for length in _LENGTHS),
    (
        UNIT_LENGTH,
        ("Div", "x", ("Sqrt", ("Add", ("ReduceSum", ("Mul", "x", "x")), "eps"))),
    ),
]


def recognise_patterns(trace: Trace) -> None:
    makers = {name: node for node in trace.nodes for name in node.outputs}
    for index, node in enumerate(trace.nodes):
        if (before := makers.get(node.inputs[0])) and before.op == "Pad":
            _take_padding(trace, node, before)
        if node.op in ("Add", "Div", "Mul"):
            _skip_expand(trace, node, makers)
        for op, pattern in _PATTERNS:
            match = _Match(trace, makers)
            if match(pattern, node.outputs[0]) and len(match.axes) == 1:
                eps = trace.scalar(match.bound.get("eps", ""))
                if eps is None and "eps" in match.bound:
                    continue
                settings = {"axes": match.axes.pop(), "epsilon": eps or 1e-24}
                inputs = [match.bound["x"]]
                trace.nodes[index] = Node(op, inputs, node.outputs, settings, node.name)
    trace.drop_unused()


class _Match:
    def __init__(self, trace: Trace, makers: dict[str, Node]) -> None:
        self.trace, self.makers = trace, makers
        self.bound: dict[str, str] = {}
        self.axes: set[tuple[int, ...]] = set()  # Of the reductions.

    def __call__(self, pattern: Pattern, tensor: str) -> bool:
        if isinstance(pattern, str):
            return self.bound.setdefault(pattern, tensor) == tensor
        if not isinstance(pattern, tuple):
            return self.trace.scalar(tensor) == pattern
        node, (op, *inputs) = self.makers.get(tensor), pattern
        if node is None or node.op != op or len(node.inputs) < len(inputs):
            return False
        if op.startswith("Reduce"):
            self.axes.add(tuple(self.trace.axes(node)))
            if not node.settings.get("keepdims", 1):
                return False
        return all(map(self, inputs, node.inputs))


def _skip_expand(trace: Trace, node: Node, makers: dict[str, Node]) -> None:
    """An Expand to the other input's shape is what broadcasting does anyway."""
    for place, name in enumerate(node.inputs):
        before, other = makers.get(name), trace.shapes.get(node.inputs[1 - place])
        if before and before.op == "Expand" and other == trace.shapes[name]:
            node.inputs[place] = before.inputs[0]


def _take_padding(trace: Trace, node: Node, pad: Node) -> None:
    """Make a Pad's border the own padding of the convolution or pooling after it."""
    pads, value = trace.setting(pad, "pads", 1), trace.setting(pad, "value", 2, 0)
    own = np.array(node.settings.get("pads", [0] * 4))
    fits = {
        "Conv": value == 0,
        "AveragePool": value == 0 and not own.any(),
        "MaxPool": value < -1e30,
    }
    plain = pad.settings.get("mode", b"constant") == b"constant" and not pad.inputs[3:]
    spatial = len(pads) == 8 and min(pads) >= 0 and not pads[[0, 1, 4, 5]].any()
    automatic = node.settings.get("auto_pad", b"").startswith(b"SAME")
    if fits.get(node.op) and plain and spatial and not automatic:
        node.inputs[0] = pad.inputs[0]
        node.settings |= {"pads": own + pads[[2, 3, 6, 7]], "count_include_pad": 1}
