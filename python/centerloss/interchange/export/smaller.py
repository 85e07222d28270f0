"""Copies of an exported ONNX model in float16 and int8, by ONNX Runtime's tools."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from centerloss.data.batches import read_batches
from centerloss.data.images import ImageFormat
from centerloss.data.opening import Inputs, open_images
from centerloss.errors import Error
from centerloss.interchange.export.onnx import INPUT_SCOPE, OUTPUT_SCOPE
from centerloss.metrics.arrays import similarities
from centerloss.nets.frozen import open_session, run_session
from centerloss.report import log

_IMAGES, _BATCH = 256, 8
_POOR = 0.98  # A mean cosine to the float32 features.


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
    with _quiet():
        open_session(graph := _whole(path))  # Which says if ONNX Runtime is missing.
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = onnx.load_from_string(graph)
        half = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
        half.topological_sort()
    return _finish(half.model, path, "fp16", inputs)


def write_int8(path: Path, inputs: NDArray[Any]) -> dict[str, Any]:
    """Three quarters of `inputs` set the ranges, and the rest judge the result."""
    judging, calibrating = np.split(inputs, [max(len(inputs) // 4, 1)])
    session = open_session(graph := _whole(path))
    (declared,), out = session.get_inputs(), path.with_suffix(".int8.onnx")
    size = declared.shape[0] if isinstance(declared.shape[0], int) else _BATCH
    count = -(-len(calibrating) // size)
    batches = iter(np.resize(calibrating, (count, size, *inputs.shape[1:])))
    with _quiet():
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
            def get_next(self) -> dict[str, Any] | None:
                return next(({declared.name: batch} for batch in batches), None)

        model = onnx.load_from_string(graph)
        quantization.quantize_static(
            model,
            out,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=[
                node.name
                for node in model.graph.node
                if node.name.startswith((f"{INPUT_SCOPE}/", f"{OUTPUT_SCOPE}/"))
            ],
        )
    return _finish(onnx.load(out), path, "int8", judging)


def _whole(path: Path) -> bytes:
    if path.with_name(f"{path.name}.data").exists():
        raise Error("--int8 and --fp16 take models of up to 1.5 GB")
    return path.read_bytes()


def _finish(model: Any, path: Path, kind: str, inputs: NDArray[Any]) -> dict[str, Any]:
    """Write `model` beside `path`, and compare the two."""
    # The thresholds were calibrated on other features.
    carried = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    carried = {k: v for k, v in carried.items() if k not in ("far", "tar")}
    onnx.helper.set_model_props(
        model, carried | dict.fromkeys(("threshold", "unknown"), "null")
    )
    (out := path.with_suffix(f".{kind}.onnx")).write_bytes(model.SerializeToString())
    features = []
    for file in (path, out):
        session = open_session(file.read_bytes())
        parts = np.array_split(inputs, -(-len(inputs) // _BATCH))
        features.append(np.vstack([run_session(session, x)["feature"] for x in parts]))
    if not np.isfinite(features).all():
        raise Error(f"this net's values overflow in {kind}; leave out --{kind}")
    cosines, size = similarities(*features), out.stat().st_size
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
