"""A model for other runtimes: ONNX, Caffe 1.0, and the preparation of its images."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from centerloss import preparation
from centerloss.data.opening import Inputs
from centerloss.errors import Error
from centerloss.files import Kind, PathLike, replacing, write_json
from centerloss.inference.model import Model
from centerloss.interchange.export import smaller
from centerloss.interchange.export.caffe import write_caffe
from centerloss.interchange.export.onnx import INPUTS, arranged, write_onnx
from centerloss.interchange.imported import synthetic_pixels
from centerloss.metrics.arrays import SIMILARITY
from centerloss.nets import loading
from centerloss.nets.filling import check_weights
from centerloss.nets.frozen import holds_graph
from centerloss.report import log
from centerloss.run import CENTERS, Run

MARKER = "model.json"
KIND = Kind(
    "export",
    MARKER,
    keys=("feature", "format", "classes"),
    version1=("deploy.prototxt", "model.caffemodel", "centers.npy"),
)


def export(
    model: Model,
    out: PathLike,
    overwrite: bool = False,
    onnx: bool = True,
    *,
    input: str = "uint8",
    int8: Inputs | None = None,
    fp16: bool = False,
    threshold: float | None = None,
) -> None:
    """Write `model` into the folder `out`.

    The graph's `input` is "uint8" of (N, rows, columns, channels) or "float" of
    (N, channels, rows, columns). `int8`, given typical images, and `fp16` each add a
    smaller copy of the graph. `threshold` replaces the calibrated one.
    """
    run = model.run
    if input not in INPUTS:
        raise Error(f"input is {input!r}; it must be one of {', '.join(INPUTS)}")
    if not onnx and (fp16 or int8 is not None or holds_graph(run.backbone().layer)):
        raise Error("--no-onnx cannot go with --int8, --fp16 or a frozen graph")
    pixels = (
        synthetic_pixels(run.format)
        if int8 is None
        else smaller.sample(int8, run.format)
    )
    description = {
        "feature": run.feature,
        "format": asdict(run.format),
        "input": input,
        "mean": run.mean,
        "scale": run.scale,
        "similarity": SIMILARITY,
        **_operating_point(model, threshold),
        "unknown": _rejection(model),
        "classes": model.classes,
    }
    inputs = [run.path, model.weights]
    with replacing(Path(out), KIND, overwrite, inputs) as stage, loading.device(False):
        net = loading.make_net(run.backbone())
        check_weights(net, model.layer_weights, model.weights)
        shapes = {name: tuple(blob.shape) for name, blob in net.blobs.items()}
        del net
        if onnx:
            write_onnx(model, shapes, description, path := stage / "model.onnx")
            batch = arranged(pixels, run.format, input)
            if fp16:
                description["fp16"] = smaller.write_fp16(path, batch)
            if int8 is not None:
                description["int8"] = smaller.write_int8(path, batch)
        if not holds_graph(run.backbone().layer):
            write_caffe(model, shapes, stage)
        if _ships_centers(run):
            np.save(stage / "centers.npy", model.centers.vectors)
        for file in () if run.format.is_vector else preparation.FILES:
            shutil.copyfile(file, stage / file.name)
        write_json(stage / MARKER, description)


def _ships_centers(run: Run) -> bool:
    """Under --neck the centers belong to a blob that the export does not give."""
    return CENTERS in run.tables and run.tables[CENTERS].input == run.feature


def _rejection(model: Model) -> dict[str, Any] | None:
    if (rule := model.rejection) is None:
        return None
    if rule.score != "probability" and not _ships_centers(model.run):
        log.warning("the threshold for `unknown` is left out: it needs the centers")
        return None
    return {"score": rule.score, "keep": rule.keep, "threshold": rule.threshold}


def _operating_point(model: Model, threshold: float | None) -> dict[str, Any]:
    """Figures only: a calibration also names files of the machine that it ran on."""
    if threshold is not None:
        if not -1 <= threshold <= 1:
            raise Error(f"the threshold is {threshold}; it must be from -1 to 1")
        return {"threshold": threshold}
    if (found := model.calibration) is None:
        return {"threshold": None}
    return {"threshold": found.threshold, "far": found.far, "tar": found.tar}
