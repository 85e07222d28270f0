"""Recognising activations by their values, however an exporter has spelled them.

Swish is a Sigmoid and a Mul, and GELU up to eight nodes in any of several orders. So
each chain of element-wise nodes is evaluated on a grid and compared with each layer.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.interchange.onnx_import.trace import Node, Trace

ACTIVATION = "Activation"  # Its settings are those of a Caffe layer, with the type.
Values = NDArray[np.float64]
_HALF = np.concatenate([[1], np.arange(1, 300) / 37, np.logspace(-3, 30, 34)])
_GRID = np.concatenate([_HALF, -_HALF])
_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Values) -> Any:
    return (1 + np.tanh(x / 2)) / 2


def _gelu(x: Values, approximate: bytes = b"none") -> Any:
    if approximate == b"none":
        return x * (1 + _erf(x / math.sqrt(2))) / 2
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _hard_sigmoid(x: Values, alpha: float = 0.2, beta: float = 0.5) -> Values:
    return np.clip(alpha * x + beta, 0, 1)


# ONNX's element-wise operators. Each takes a node's inputs and its attributes.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Div": np.divide,
    "Elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    "Erf": _erf,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x > 0, x, alpha * x),
    "Max": lambda *terms: np.maximum.reduce(np.broadcast_arrays(*terms)),
    "Min": lambda *terms: np.minimum.reduce(np.broadcast_arrays(*terms)),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sub": np.subtract,
    "Swish": lambda x, alpha=1.0: x * _sigmoid(alpha * x),
    "Tanh": np.tanh,
}


def _layers(y: Values) -> Iterator[tuple[dict[str, Any], Values]]:
    """Each layer with the settings that could make it give `y`, and what it gives."""
    x, f = _GRID, FUNCTIONS
    at_1, at_minus_1, low, high = y[0], y[len(_HALF)], y.min(), y.max()
    for kind, op in [
        *[("ReLU", "Relu"), ("Sigmoid", "Sigmoid"), ("TanH", "Tanh")],
        *[("AbsVal", "Abs"), ("BNLL", "Softplus"), ("HardSwish", "HardSwish")],
    ]:
        yield {"type": kind}, f[op](x)
    yield {"type": "HardSigmoid"}, _hard_sigmoid(x, 1 / 6)
    yield {"type": "Swish"}, f["Swish"](x)
    yield {"type": "GELU"}, _gelu(x)
    yield {"type": "GELUTanh"}, _gelu(x, b"tanh")
    slope, alpha = -at_minus_1, at_minus_1 / math.expm1(-1)
    beta = np.log(at_1 / (1 - at_1))
    leaky = {"negative_slope": slope}
    yield {"type": "ReLU", "relu_param": leaky}, f["LeakyRelu"](x, slope)
    yield {"type": "Clip", "clip_param": {"min": low, "max": high}}, x.clip(low, high)
    yield {"type": "ELU", "elu_param": {"alpha": alpha}}, f["Elu"](x, alpha)
    yield {"type": "Swish", "swish_param": {"beta": beta}}, f["Swish"](x, beta)


def recognise_activations(trace: Trace) -> None:
    """Replace the last node of each chain that is an activation."""
    # For each tensor: its values on the grid, as a function of each earlier tensor.
    curves: dict[str, dict[str, Values]] = {}
    for index, node in enumerate(trace.nodes):
        output = node.outputs[0]
        with np.errstate(all="ignore"):
            curves[output] = _curves(trace, node, curves)
            matches = (
                Node(ACTIVATION, [source], [output], layer, node.name)
                for source, y in curves[output].items()
                for layer, expected in _layers(y)
                if np.allclose(y, expected, rtol=1e-5, atol=2e-6)
            )
            trace.nodes[index] = next(matches, node)
    trace.drop_unused()


def _curves(
    trace: Trace, node: Node, known: dict[str, dict[str, Values]]
) -> dict[str, Values]:
    """The earliest source comes first, so the longest chain is the one to match."""
    given = [name for name in node.inputs if name]
    varying = [name for name in given if trace.scalar(name) is None]
    if node.op not in FUNCTIONS or any(name in trace.constants for name in varying):
        return {}
    options = {name: known.get(name, {}) | {name: _GRID} for name in varying}
    curves = {}
    for source in options[varying[0]]:
        same_shape = trace.shapes[source] == trace.shapes[node.outputs[0]]
        if same_shape and all(source in each for each in options.values()):
            terms = [
                options[name][source] if name in options else trace.scalar(name)
                for name in node.inputs
            ]
            curves[source] = FUNCTIONS[node.op](*terms, **node.settings)
    return curves
