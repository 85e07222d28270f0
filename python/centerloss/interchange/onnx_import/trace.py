"""A graph's operations on the images, with its constants folded and its shapes known.

ONNX Runtime does both, in one run. Whatever does not depend on the images' values,
such as a Reshape's target that is computed from a Shape, counts as a constant.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from centerloss.interchange.onnx_import.source import INPUT, inputs_of
from centerloss.nets.frozen import open_session

Shape = tuple[int, ...]


class Untranslatable(Exception):
    """The graph has no Caffe form. The argument says which operator is why."""


@dataclass
class Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    name: str = ""


@dataclass
class Trace:
    nodes: list[Node]
    outputs: list[str]
    constants: dict[str, NDArray[Any]]
    shapes: dict[str, Shape]

    def setting(self, node: Node, name: str, place: int, default: Any = None) -> Any:
        """What is an attribute in older opsets and the input `place` in newer ones."""
        given = [*node.inputs, *[""] * place][place]
        if given and given not in self.constants:
            raise Untranslatable(f"{node.op} with {name} that depend on the image")
        return self.constants[given] if given else node.settings.get(name, default)

    def axes(self, node: Node) -> list[int]:
        """Those that a reduction sums over."""
        rank = len(self.shapes[node.inputs[0]])
        return sorted(int(a) % rank for a in self.setting(node, "axes", 1, range(rank)))

    def scalar(self, name: str) -> float | None:
        value = self.constants.get(name)
        return None if value is None or value.size != 1 else float(value.item())

    def readers(self) -> Counter[str]:
        return Counter([*self.outputs, *(x for n in self.nodes for x in n.inputs)])

    def drop_unused(self) -> None:
        wanted, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.outputs):
                wanted.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]


def image_nodes(model: Any) -> list[Node]:
    """The nodes whose results depend on the images' values."""
    varying, nodes = {INPUT}, []
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and varying & set(inputs_of(node)):
            varying.update(filter(None, node.output))
            settings = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            op = ".".join(filter(None, [node.domain, node.op_type]))
            op = op.removeprefix("ai.onnx.")
            nodes.append(Node(op, [*node.input], [*node.output], settings, node.name))
    return nodes


def trace(model: Any, shape: Sequence[int]) -> Trace:
    """`shape` is that of the batch that the graph is run on."""
    nodes, outputs = image_nodes(model), [value.name for value in model.graph.output]
    varying = [INPUT, *(name for node in nodes for name in node.outputs if name)]
    wanted = {name for node in nodes for name in node.inputs if name} - set(varying)
    values = evaluate(model, shape, wanted, varying)
    shapes = {name: tuple(values.pop(f"{name}/shape").tolist()) for name in varying}
    same: dict[str, str] = {}
    for node in nodes:
        node.inputs = [same.get(name, name) for name in node.inputs]
        to_float = node.settings.get("to") == TensorProto.FLOAT or node.name == INPUT
        if node.op in ("Identity", "Dropout") or (node.op == "Cast" and to_float):
            same[node.outputs[0]] = node.inputs[0]
    found = Trace(nodes, [same.get(name, name) for name in outputs], values, shapes)
    found.drop_unused()
    return found


def evaluate(
    model: Any, shape: Sequence[int], names: Iterable[str], measured: Iterable[str] = ()
) -> dict[str, NDArray[Any]]:
    """The tensors `names` for a batch of zeros, and NAME/shape for the `measured`."""
    asked, probe = set(names), deepcopy(model)
    stored = (tensor for tensor in model.graph.initializer if tensor.name in asked)
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in stored}
    computed = list(asked - values.keys())
    for name in measured:
        probe.graph.node.append(helper.make_node("Shape", [name], [f"{name}/shape"]))
        computed.append(f"{name}/shape")
    if computed:
        del probe.graph.output[:]
        probe.graph.output.extend(map(helper.make_empty_tensor_value_info, computed))
        session = open_session(probe.SerializeToString(), optimize=False)
        results = session.run(computed, {INPUT: np.zeros(shape, np.float32)})
        values.update(zip(computed, results, strict=True))
    return values
