"""`import`: a run from an ONNX file, as Caffe layers or else as a frozen graph."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from caffe.proto import caffe_pb2
from centerloss.data.images import VECTOR, ImageFormat
from centerloss.errors import Error
from centerloss.files import PathLike, check_output, read_json
from centerloss.inference.model import Model
from centerloss.interchange.class_names import Names
from centerloss.interchange.imported import (
    ClassRows,
    Floats,
    Imported,
    Size,
    image_format,
)
from centerloss.interchange.onnx_import.operators import linear_map, translate
from centerloss.interchange.onnx_import.source import Source, blaming
from centerloss.interchange.onnx_import.trace import (
    Untranslatable,
    evaluate,
    image_nodes,
    trace,
)
from centerloss.interchange.standardization import Numbers, Standardization, read_mean
from centerloss.nets.frozen import graph_layer, open_session, run_session
from centerloss.nets.weights import Weights
from centerloss.report import log
from centerloss.run import CLASSIFIER, KIND

_IMAGE, _FEATURE, _SCORED = "data", "feature", "scored"
_AFTER_SCORES = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Softmax")


def import_onnx(
    model: PathLike,
    out: PathLike,
    *,
    feature: str | None = None,
    token: int | None = None,
    size: Size | None = None,
    resize: Size | None = None,
    mean: Numbers | PathLike | None = None,
    scale: Numbers | None = None,
    rgb: bool | None = None,
    fit: str | None = None,
    detector: PathLike | None = None,
    resample: str | None = None,
    classes: Names | None = None,
    overwrite: bool = False,
) -> Model:
    """Make the run `out` from the ONNX file `model`.

    `feature` names a tensor, by default the only output, and `token` picks one row of
    a transformer's. The other settings are `import_model`'s. A file that `export`
    wrote knows them all; for any other, `mean`, `scale` and `rgb` are required.
    """
    path, out = Path(model), Path(out)
    check_output(out, KIND, overwrite, [path])
    source = Source(path)
    with blaming(path), tempfile.TemporaryDirectory() as folder:
        ours = _our_metadata(source)
        format = _format(source, ours, size, resize, fit, detector, resample)
        standardization = _standardization(source, ours, format, mean, scale, rgb)
        tensors = {_FEATURE: _feature(source, format, feature, token)}
        given = ours.get("classes") or None if classes is None else classes
        classifier = _classifier(source, format, tensors[_FEATURE], given is not None)
        scores = {}
        if classifier:
            scores[CLASSIFIER] = classifier.layer
            if _origin(source, classifier.input) == _origin(source, tensors[_FEATURE]):
                classifier = classifier._replace(input=_FEATURE)
            else:
                tensors[_SCORED] = classifier.input
                classifier = classifier._replace(input=_SCORED)
        try:
            graph = source.graph(format.shape, list(tensors.values()))
            traced = trace(graph, _probe(source, format))
            net, weights = translate(traced, _IMAGE, list(tensors))
        except Untranslatable as error:
            log.info("%s will run frozen: no layer can train its %s", path.name, error)
            net, weights = _frozen(source, format, tensors, Path(folder), str(error))
            scores = {}  # A quantized graph rounds them.
        checked = {"feature": tensors[_FEATURE], **scores}
        imported = Imported(
            *(net, weights, _IMAGE, _FEATURE, format, standardization),
            source=lambda inputs: _run(source, format, checked, inputs),
            tables={CLASSIFIER: classifier} if classifier else {},
            classes=given,
        )
        return imported.save(out, overwrite, [path])


def _our_metadata(source: Source) -> dict[str, Any]:
    """What `export` has recorded. Its graphs take R, G, B from 0 to 255."""
    if not {"classes", "format", "similarity"} <= source.metadata.keys():
        return {}
    return {key: json.loads(source.metadata[key]) for key in ("classes", "format")}


def _format(
    source: Source,
    ours: Mapping[str, Any],
    size: Size | None,
    resize: Size | None,
    fit: str | None,
    detector: PathLike | None,
    resample: str | None,
) -> ImageFormat:
    channels, height, width = source.shape
    stored = dict(ours.get("format", {}))
    if stored and not any((size, resize, fit, detector, resample)):
        with suppress(Error):  # A face detector is in the model.json alone.
            beside = read_json(source.path.with_name("model.json"), "format")["format"]
            stored = beside if beside | {"detector": ""} == stored else stored
        if stored["fit"] != "face" or stored["detector"]:
            return ImageFormat(**stored)
    if source.takes_vectors and channels:
        return ImageFormat(channels, 1, 1, VECTOR)
    if channels not in (1, 3):
        raise Error(f"{source.path} does not say that it takes grey or colour images")
    if size is None and not (height and width):
        raise Error(f"{source.path} does not say the images' size; pass --size")
    kept = {k: stored[k] for k in ("ink", "black", "white") if k in stored}
    if stored.get("resize_width") and not (size or resize):
        resize = stored["resize_width"], stored["resize_height"]
    kept["resample"] = resample or stored.get("resample", "bilinear")
    fit = fit or stored.get("fit", "stretch")
    return image_format(
        channels, size or (width, height), resize, fit, detector, **kept
    )


def _standardization(
    source: Source,
    ours: Mapping[str, Any],
    format: ImageFormat,
    mean: Numbers | PathLike | None,
    scale: Numbers | None,
    rgb: bool | None,
) -> Standardization:
    """A guess would give plausible, wrong features, so none is made."""
    if ours or source.takes_bytes:
        if mean is not None or scale is not None:
            raise Error(
                f"{source.path} standardizes its pixels itself; leave out --mean and "
                "--scale"
            )
        mean, scale = 0, 1
    if format.channels == 1 or format.is_vector:
        rgb = False
    elif ours and rgb is None:
        rgb = True
    if mean is None or scale is None or rgb is None:
        options = {"--mean": mean, "--scale": scale, "--rgb or --bgr": rgb}
        raise Error(
            f"{source.path} does not say how its pixels are prepared. Pass "
            f"{', '.join(name for name, value in options.items() if value is None)}: "
            "the net's input is (pixel - mean) * scale, with pixels from 0 to 255"
        )
    return Standardization.of(read_mean(mean), scale, rgb, format)


def _feature(
    source: Source, format: ImageFormat, name: str | None, token: int | None
) -> str:
    only = source.outputs if _FEATURE not in source.outputs else [_FEATURE]
    if name is None and len(only) == 1 and not _passes(source, only[0], "Softmax"):
        name = only[0]
        if (last := source.makers[_before(source, name)[-1]]).op_type == "Gemm":
            log.info(
                "the feature is the output %s. If that holds class scores, pass "
                "--feature %s",
                *(name, last.input[0]),
            )
    if name not in source.makers:
        nodes = image_nodes(source.graph(format.shape, source.outputs))
        inner = [x.outputs[0] for x in nodes if x.outputs[0] not in source.outputs]
        raise Error(
            f"pass --feature with one of the tensors of {source.path}. Its outputs are "
            f"{', '.join(source.outputs)}, and the last before them "
            f"{', '.join(inner[-6:])}"
        )
    assert name is not None
    graph, batch = source.graph(format.shape, [name]), _probe(source, format)
    shape = evaluate(graph, batch, [], [name])[f"{name}/shape"].tolist()
    if len(shape) < 2 or shape[0] != batch[0]:
        raise Error(f"{name} in {source.path} has no row for each image: it is {shape}")
    if (len(shape) == 3) != (token is not None) or not 0 <= (token or 0) < shape[1]:
        raise Error(
            f"{name} in {source.path} is {shape[1:]} for each image. --token is for a "
            "tensor of tokens, and picks one: a ViT's class token is 0"
        )
    if token is None:
        return name
    index = source.append("Constant", value_int=token)
    return source.append("Gather", name, index, axis=1)


def _before(source: Source, name: str, ops: tuple[str, ...] = _AFTER_SCORES) -> Any:
    """`name`, and the tensors that lead to it through `ops` alone."""
    node = source.makers.get(name)
    passes = node and node.op_type in ops and node.input[0] in source.makers
    return [name, *(_before(source, node.input[0], ops) if node and passes else [])]


def _passes(source: Source, name: str, op: str) -> bool:
    return any(source.makers[x].op_type == op for x in _before(source, name))


def _origin(source: Source, name: str) -> Any:
    return _before(source, name, ("Flatten", "Identity"))[-1]


def _classifier(
    source: Source, format: ImageFormat, feature: str, named: bool
) -> ClassRows | None:
    """The Gemm behind an output, if a softmax or class names show it to be one."""
    for output in source.outputs:
        chain = _before(source, output)
        last = source.makers[chain[-1]]
        is_one = named or _passes(source, output, "Softmax")
        if is_one and last.op_type == "Gemm" and feature not in chain:
            graph = source.graph(format.shape, [chain[-1]])
            node, names = image_nodes(graph)[-1], [x for x in last.input[1:] if x]
            values = evaluate(graph, _probe(source, format), names)
            rows, *bias = linear_map(
                node, [values[x].astype(np.float32) for x in names]
            )
            shift = bias[0] if bias else np.zeros(len(rows), np.float32)
            return ClassRows(chain[-1], last.input[0], rows, shift)
    return None


def _probe(source: Source, format: ImageFormat) -> tuple[int, ...]:
    """Two images where it may be, which tells the batch from an axis of 1."""
    return source.batch or 2, *format.shape


def _as_rows(source: Source, format: ImageFormat, tensors: Mapping[str, str]) -> Any:
    flat = [source.append("Flatten", name) for name in tensors.values()]
    rows = [source.append("Cast", name, to=TensorProto.FLOAT) for name in flat]
    return source.graph(format.shape, rows).SerializeToString()


def _run(
    source: Source, format: ImageFormat, tensors: Mapping[str, str], inputs: Floats
) -> dict[str, Floats]:
    outputs = run_session(open_session(_as_rows(source, format, tensors)), inputs)
    return dict(zip(tensors, outputs.values(), strict=True))


def _frozen(
    source: Source,
    format: ImageFormat,
    tensors: Mapping[str, str],
    folder: Path,
    reason: str,
) -> tuple[Any, Weights]:
    graph, blank = _as_rows(source, format, tensors), np.zeros((1, *format.shape), "f4")
    outputs = run_session(open_session(graph), blank).values()
    widths = {top: rows.shape[1] for top, rows in zip(tensors, outputs, strict=True)}
    layer = graph_layer(graph, folder, _IMAGE, format.shape, widths, reason)
    return caffe_pb2.NetParameter(name="imported", layer=[layer]), {}
