"""A model for other runtimes: ONNX, Caffe 1.0, and the preparation of its images."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.data import prepare
from centerloss.errors import Error
from centerloss.files import Kind, PathLike, replacing, write_json
from centerloss.inference.model import Model
from centerloss.interchange.export.caffe import write_caffe
from centerloss.metrics.arrays import SIMILARITY
from centerloss.nets import loading
from centerloss.nets.filling import check_weights
from centerloss.run import CENTERS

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
    threshold: float | None = None,
) -> None:
    """Write `model` into the folder `out`. `threshold` replaces the calibrated one."""
    run = model.run
    description = {
        "feature": run.feature,
        "format": asdict(run.format),
        "mean": run.mean,
        "scale": run.scale,
        "similarity": SIMILARITY,
        **_operating_point(model, threshold),
        "classes": model.classes,
    }
    inputs = [run.path, model.weights]
    with replacing(Path(out), KIND, overwrite, inputs) as stage, loading.device(False):
        net = loading.make_net(run.backbone())
        check_weights(net, model.layer_weights, model.weights)
        shapes = {name: tuple(blob.shape) for name, blob in net.blobs.items()}
        del net
        if onnx:
            from centerloss.interchange.export.onnx import write_onnx

            write_onnx(model, shapes, description, stage / "model.onnx")
        write_caffe(model, shapes, stage)
        # Under --neck the centers belong to a blob that the export does not give.
        if CENTERS in run.tables and run.tables[CENTERS].input == run.feature:
            np.save(stage / "centers.npy", model.centers.vectors)
        if not run.format.is_vector:
            shutil.copyfile(prepare.__file__, stage / "prepare.py")
        write_json(stage / MARKER, description)


def _operating_point(model: Model, threshold: float | None) -> dict[str, Any]:
    """Figures only: a calibration also names files of the machine that it ran on."""
    if threshold is not None:
        if not -1 <= threshold <= 1:
            raise Error(f"the threshold is {threshold}; it must be from -1 to 1")
        return {"threshold": threshold}
    if (found := model.calibration) is None:
        return {"threshold": None}
    return {"threshold": found.threshold, "far": found.far, "tar": found.tar}
