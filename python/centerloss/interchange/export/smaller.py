"""Copies of an exported ONNX model in float16 and int8, by ONNX Runtime's tools."""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from centerloss.data.batches import read_batches
from centerloss.data.images import ImageFormat
from centerloss.data.opening import Inputs, open_images
from centerloss.errors import Error
from centerloss.metrics.arrays import similarities
from centerloss.nets.frozen import open_session, run_session, runtime
from centerloss.report import log

_IMAGES, _BATCH = 256, 8
_POOR, _USELESS = 0.98, 0.9  # Mean cosines to the float32 features.
_LINEAR = ("Conv", "Gemm", "MatMul")
# Most of what a MobileNetV3 loses to int8 is lost in this many first convolutions.
_FIRST_STAGE = 5


def sample(data: Inputs, format: ImageFormat) -> NDArray[Any]:
    """The pixels of images from all over `data`, in random order."""
    source = open_images(data, format)
    rows = np.random.default_rng(0).permutation(len(source))[:_IMAGES]
    batches = read_batches(source.select(rows), format, skip_unreadable=True)
    pixels = np.concatenate([batch.pixels for batch in batches])
    if len(pixels) < 2:
        raise Error(f"--int8 needs many typical images, and can read {len(pixels)}")
    return pixels[np.random.default_rng(0).permutation(len(pixels))]


def write_fp16(path: Path, inputs: NDArray[Any]) -> dict[str, Any]:
    expected = _features(model := _folded(path), inputs)
    with _quiet():
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        half = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
        half.topological_sort()
    cosines = similarities(expected, _features(half.model, inputs))
    return _write(half.model, path, "fp16", cosines)


def write_int8(path: Path, inputs: NDArray[Any]) -> dict[str, Any]:
    """Three quarters of `inputs` set the ranges, and the rest judge the result."""
    judging, calibrating = np.split(inputs, [max(len(inputs) // 4, 1)])
    model, tries = _folded(path), []
    expected = _features(model, judging)
    for spared in (0, _FIRST_STAGE):
        small = _quantized(model, calibrating, spared)
        tries.append((small, similarities(expected, _features(small, judging))))
        if tries[-1][1].mean() >= _POOR:
            break
    small, cosines = max(tries, key=lambda each: float(each[1].mean()))
    if cosines.mean() < _USELESS:  # As with a transformer, whose activations spike.
        log.info("only the weights are in int8, so the file is smaller but no faster")
        _drop_rounding(small := _quantized(model, calibrating, 0, keep_relu=True))
        cosines = similarities(expected, _features(small, judging))
    if cosines.mean() < _USELESS:
        raise Error(
            f"in int8 this net's features keep a cosine of only {cosines.mean():.2f}; "
            "use --fp16"
        )
    return _write(small, path, "int8", cosines)


def _drop_rounding(model: Any) -> None:
    """Undo each activation's pair of QuantizeLinear and DequantizeLinear."""
    nodes = model.graph.node
    rounded = {x.output[0]: x.input[0] for x in nodes if x.op_type == "QuantizeLinear"}
    for node in list(nodes):
        if node.op_type == "QuantizeLinear":
            nodes.remove(node)
        elif node.op_type == "DequantizeLinear" and node.input[0] in rounded:
            plain = [rounded[node.input[0]]], list(node.output)
            node.CopyFrom(onnx.helper.make_node("Identity", *plain))


def _quantized(
    model: Any, inputs: NDArray[Any], spared: int, keep_relu: bool = False
) -> Any:
    """With the first `spared` layers that have learned weights left in float32.

    Rounding to a range does a ReLU's work, so that is dropped unless `keep_relu`.
    """
    from onnxruntime import quantization

    (declared,) = model.graph.input
    size = declared.type.tensor_type.shape.dim[0].dim_value or _BATCH
    batches = iter(
        np.resize(inputs, (-(-len(inputs) // size), size, *inputs.shape[1:]))
    )

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            return next(({declared.name: batch} for batch in batches), None)

    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = []
    for node in model.graph.node:
        if node.op_type in _LINEAR and node.input[1] in constants:
            weights, *bias = (constants[x] for x in node.input[1:] if x in constants)
            # Not those that order the colours, or score a center that never started.
            huge = any(onnx.numpy_helper.to_array(b).min() < -1e30 for b in bias)
            if math.prod(weights.dims) > 9 and not huge:
                layers.append(node.name)
    with _quiet(), tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            deepcopy(model),
            out := Path(folder, "model.onnx"),
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=list(_LINEAR),
            nodes_to_quantize=layers[min(spared, len(layers) // 2) :],
            extra_options={
                "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
                "QDQKeepRemovableActivations": keep_relu,
            },
        )
        return onnx.load(out)


def _folded(path: Path) -> Any:
    """The model with each BatchNorm folded into its convolution, and nodes named."""
    if path.with_name(f"{path.name}.data").exists():
        raise Error("--int8 and --fp16 take models of up to 1.5 GB")
    with tempfile.TemporaryDirectory() as folder:
        onnxruntime = runtime()
        options = onnxruntime.SessionOptions()
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = (
            levels.ORT_ENABLE_BASIC
        )  # Standard operators.
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        options.log_severity_level = 3
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    return model


def _features(model: Any, inputs: NDArray[Any]) -> NDArray[np.float32]:
    session = open_session(model.SerializeToString())
    parts = np.array_split(inputs, -(-len(inputs) // _BATCH))
    found = np.vstack([run_session(session, part)["feature"] for part in parts])
    if not np.isfinite(found).all():
        raise Error("this net's values overflow; leave out --fp16 and --int8")
    return found


def _write(model: Any, path: Path, kind: str, cosines: NDArray[Any]) -> dict[str, Any]:
    """Write `model` beside `path`, but not the thresholds of its float32 features."""
    carried = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    carried = {k: v for k, v in carried.items() if k not in ("far", "tar")}
    carried |= dict.fromkeys(("threshold", "unknown"), "null")
    onnx.helper.set_model_props(model, carried)
    size = (out := path.with_suffix(f".{kind}.onnx")).write_bytes(
        model.SerializeToString()
    )
    log.log(
        logging.WARNING if cosines.mean() < _POOR else logging.INFO,
        "%s: %.1f MB, %.0f%% of %s; cosine to its features %.4f on average, and "
        "%.4f at worst",
        *(out.name, size / 1e6, 100 * size / path.stat().st_size, path.name),
        *(cosines.mean(), cosines.min()),
    )
    return {"file": out.name, "bytes": size, "cosine": float(cosines.mean())}


@contextmanager
def _quiet() -> Iterator[None]:
    """These tools log advice to the root logger, and set it up if nobody has."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
