"""A model as one ONNX file, from prepared images to features and scores."""

import json
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.inference.model import Model
from centerloss.interchange.export.graph import Graph
from centerloss.interchange.export.operators import (
    OPERATORS,
    Call,
    Unsupported,
    unit_length,
)
from centerloss.interchange.export.stock import Shapes
from centerloss.metrics.tables import ClassTable
from centerloss.nets import frozen
from centerloss.nets.plain import plain, unit_rows
from centerloss.run import CENTERS, CLASSIFIER, Run

INPUTS = ("uint8", "float")
_PACKAGE = "caffe-center-loss"


def write_onnx(
    model: Model, shapes: Shapes, description: dict[str, Any], path: Path
) -> None:
    run, graph = model.run, Graph(path)
    batch: int | str = "N"
    for layer in filter(frozen.is_graph, run.backbone().layer):
        inner = onnx.load(frozen.file_of(layer))
        graph.opsets = {each.domain: each.version for each in inner.opset_import}
        graph.ir_version = inner.ir_version
        batch = inner.graph.input[0].type.tensor_type.shape.dim[0].dim_value or "N"
    declared, standardized = _input(graph, run, description["input"], batch)
    values = _backbone(graph, model, shapes, standardized)

    graph.scope = "output"
    feature = graph.add("Flatten", values[run.feature])
    width = math.prod(shapes[run.feature][1:])
    outputs = [graph.name_output(feature, "feature", [batch, width])]
    if name := next((name for name in (CLASSIFIER, CENTERS) if name in run.tables), ""):
        rows = graph.add("Flatten", values[run.tables[name].input])
        scores = _scores(graph, rows, model.tables[name])
        outputs.append(graph.name_output(scores, "scores", [batch, len(model.classes)]))

    proto = helper.make_model(
        helper.make_graph(graph.nodes, "model", [declared], outputs, graph.constants),
        opset_imports=[helper.make_opsetid(*each) for each in graph.opsets.items()],
        ir_version=graph.ir_version,
        producer_name=_PACKAGE,
        producer_version=version(_PACKAGE),
    )
    carried = {
        k: v for k, v in description.items() if k not in ("feature", "mean", "scale")
    }
    # A face detector would be a large share of a small net's file; model.json has it.
    carried["format"] = carried["format"] | {"detector": ""}
    helper.set_model_props(proto, {k: json.dumps(v) for k, v in carried.items()})
    path.write_bytes(proto.SerializeToString())


def arranged(pixels: NDArray[Any], format: ImageFormat, kind: str) -> NDArray[Any]:
    """A batch in Caffe's layout as the graph's input of that `kind` takes it."""
    if format.is_vector:
        return np.asarray(pixels[:, :, 0, 0], np.float32)
    if kind == "float":
        return np.ascontiguousarray(pixels[:, ::-1], np.float32)
    return np.ascontiguousarray(pixels[:, ::-1].transpose(0, 2, 3, 1), np.uint8)


def _input(graph: Graph, run: Run, kind: str, batch: int | str) -> tuple[Any, str]:
    graph.scope = "input"
    channels, height, width = run.format.shape
    mean = np.broadcast_to(np.array(run.mean, np.float32), channels)
    declare = helper.make_tensor_value_info
    if run.format.is_vector:
        declared = declare("vectors", TensorProto.FLOAT, [batch, channels])
        x = graph.add("Reshape", "vectors", [-1, channels, 1, 1])
    elif kind == "float":
        declared = declare(
            "images", TensorProto.FLOAT, [batch, channels, height, width]
        )
        # Every runtime has a convolution, and not all have Gather.
        filters = np.eye(channels)[::-1, :, None, None] * run.scale
        shift = -mean * run.scale
        return declared, graph.add(
            "Conv", "images", filters, shift, kernel_shape=[1, 1]
        )
    else:
        declared = declare(
            "images", TensorProto.UINT8, [batch, height, width, channels]
        )
        x = graph.add("Cast", "images", to=TensorProto.FLOAT)
        x = graph.add("Transpose", x, perm=[0, 3, 1, 2])
        if channels == 3:
            x = graph.add("Gather", x, [2, 1, 0], axis=1)
    x = graph.add("Sub", x, mean.reshape(1, -1, 1, 1))
    return declared, graph.add("Mul", x, float(run.scale))


def _backbone(graph: Graph, model: Model, shapes: Shapes, x: str) -> dict[str, str]:
    """The graph's name for each blob."""
    values, refused = {model.run.input: x}, []
    for original in model.run.backbone().layer:
        if original.type == "Input":
            continue
        layer, blobs = plain(original, model.layer_weights.get(original.name, []))
        graph.scope = layer.name
        call = Call(
            layer,
            blobs,
            [values[name] for name in layer.bottom],
            [shapes[name] for name in layer.bottom],
            [shapes[name] for name in layer.top],
        )
        try:
            if layer.type not in OPERATORS:
                raise Unsupported
            results = OPERATORS[layer.type](graph, call)
            results = [results] if isinstance(results, str) else results
            if len(results) != len(layer.top):
                raise Unsupported("a second top")
        except Unsupported as error:
            refused.append(f"{layer.name} ({' with '.join([layer.type, *error.args])})")
            results = [""] * len(layer.top)
        values.update(zip(layer.top, results, strict=True))
    if refused:
        raise Error(
            f"these layers cannot be exported to ONNX: {', '.join(refused)}. Pass "
            "--no-onnx to write the Caffe files alone"
        )
    return values


def _scores(graph: Graph, rows: str, table: ClassTable) -> str:
    vectors, bias = table.vectors, table.bias
    if table.cosine:
        rows = graph.add(
            "Mul", unit_length(graph, rows, [1], 1e-24), float(table.scale)
        )
        # A center that has not started is never chosen.
        bias = np.where(vectors.any(axis=1), 0, np.finfo(np.float32).min)
        vectors = unit_rows(vectors, 1e-24)
    return graph.add("Gemm", rows, vectors, *([] if bias is None else [bias]), transB=1)
