"""An ONNX file, with its input brought to floats of (N, channels, rows, columns)."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import TensorProto, helper

from centerloss.errors import Error

INPUT = "centerloss/input"
_OLDEST_OPSET = 13
_PIXEL_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The errors of onnx and ONNX Runtime share no base class, and name no file."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        raise Error(f"{path} is damaged, or no model that can run: {reason}") from error


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        with blaming(path):
            self.model: Any = _load(path)
        graph = self.model.graph
        self.metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        self.outputs: list[str] = [output.name for output in graph.output]
        self.makers = {name: node for node in graph.node for name in node.output}
        constants = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in constants]
        if len(inputs) != 1:
            names = [value.name for value in inputs]
            raise Error(f"{path} has the inputs {names}; it must take images alone")
        self._input, tensor = inputs[0].name, inputs[0].type.tensor_type
        self._type = tensor.elem_type
        self._dims = [max(dim.dim_value, 0) for dim in tensor.shape.dim]  # 0 for any.
        self._last = self._dims[1:2] not in ([1], [3]) and self._dims[3:] in ([1], [3])
        if len(self._dims) not in (2, 4) or self._type not in _PIXEL_TYPES:
            raise Error(
                f"{path} takes {helper.printable_type(inputs[0].type)} of "
                f"{len(self._dims)} axes, which is no batch of images or of vectors"
            )

    @property
    def batch(self) -> int:
        """The batch size that it fixes, or 0."""
        return self._dims[0]

    @property
    def takes_bytes(self) -> bool:
        return bool(self._type == TensorProto.UINT8)

    @property
    def takes_vectors(self) -> bool:
        return len(self._dims) == 2

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, rows and columns, with 0 for what it leaves open."""
        channels, height, width = [*self._dims[1:], 1, 1][:3]
        if self._last:
            return width, channels, height
        if not channels:  # The first convolution's filters tell.
            graph = self.model.graph
            filters = [node.input[1] for node in graph.node if node.op_type == "Conv"]
            found = (t.dims[1] for t in graph.initializer if t.name in filters[:1])
            channels = next(found, 0)
        return channels, height, width

    def append(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and name its output."""
        name = f"centerloss/{op}_{len(self.model.graph.node)}"
        self.model.graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def graph(self, shape: Sequence[int], outputs: Sequence[str]) -> Any:
        """A model from `INPUT`, of (N, *`shape`), to `outputs`, and nothing else."""
        first = [helper.make_node("Identity", [INPUT], [f"{INPUT}/arranged"])]
        if self.takes_vectors:
            first[0].op_type = "Flatten"
        elif self._last:
            first[0].op_type = "Transpose"
            first[0].attribute.append(helper.make_attribute("perm", [0, 2, 3, 1]))
        cast = helper.make_node("Cast", first[0].output, [self._input], to=self._type)
        cast.name = INPUT
        nodes = _needed([*first, cast, *self.model.graph.node], outputs)
        used = {name for node in nodes for name in inputs_of(node)}
        declared = helper.make_tensor_value_info(
            INPUT, TensorProto.FLOAT, [self.batch or "N", *shape]
        )
        graph = helper.make_graph(
            nodes,
            "graph",
            [declared],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [tensor for tensor in self.model.graph.initializer if tensor.name in used],
        )
        _forget_origin(graph)
        return helper.make_model(
            graph,
            opset_imports=self.model.opset_import,
            ir_version=max(self.model.ir_version, 7),
        )


def inputs_of(node: Any) -> list[str]:
    """With those that the branches of an If or the body of a Loop read."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in inputs_of(each))]


def _load(path: Path) -> Any:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    size = path.stat().st_size
    entries = (e for tensor in model.graph.initializer for e in tensor.external_data)
    for name in {entry.value for entry in entries if entry.key == "location"}:
        data = (path.parent / name).resolve()
        if not data.is_relative_to(path.parent.resolve()):
            raise Error(f"{path} keeps weights in {name}, which is outside its folder")
        if not data.is_file():
            raise Error(f"{path} keeps weights in {name}, which is missing")
        size += data.stat().st_size
    if size > onnx.checker.MAXIMUM_PROTOBUF:
        raise Error(f"{path} has {size / 1e9:.1f} GB of weights; the limit is 2 GB")
    onnx.load_external_data_for_model(model, str(path.parent))
    for each in model.opset_import:
        each.domain = "" if each.domain == "ai.onnx" else each.domain
    opsets = {each.domain: each.version for each in model.opset_import}
    if not model.graph.node or "" not in opsets:
        raise ValueError("it holds no graph")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    if opsets[""] < _OLDEST_OPSET:
        kept = deepcopy(list(model.metadata_props))
        model.ir_version = max(model.ir_version, 7)  # Constants need not be inputs.
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        helper.set_model_props(model, {entry.key: entry.value for entry in kept})
    return model


def _needed(nodes: Sequence[Any], outputs: Iterable[str]) -> list[Any]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(filter(None, inputs_of(node)))
            kept.append(node)
    return kept[::-1]


def _forget_origin(graph: Any) -> None:
    """PyTorch's exporters note their stack traces, with the author's paths."""
    values = (*graph.initializer, *graph.value_info, *graph.input, *graph.output)
    for part in (graph, *graph.node, *values):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_origin(attribute.g)
