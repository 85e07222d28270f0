"""A deploy net and weights of stock layers, for any Caffe or OpenCV."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from centerloss.files import Kind, PathLike, replacing, write_json
from centerloss.nets import loading
from centerloss.nets.portable import portable
from centerloss.runs.model import Model

MARKER = "model.json"
KIND = Kind(
    "export",
    MARKER,
    keys=("feature", "format", "classes"),
    version1=("deploy.prototxt", "model.caffemodel", "centers.npy"),
)


def export(model: Model, out: PathLike, overwrite: bool = False) -> None:
    run = model.run
    with replacing(Path(out), KIND, overwrite, [run.path, model.weights]) as stage:
        proto = portable(run.deploy())
        net = loading.make_net(proto)
        with loading.caffe_log():
            net.share_with(model.net)
        loading.write_prototxt(stage / "deploy.prototxt", proto)
        loading.save_weights(net, stage / "model.caffemodel")
        np.save(stage / "centers.npy", model.centers.vectors)
        description = {
            "feature": run.feature,
            "format": asdict(run.format),
            "mean": run.mean,
            "scale": run.scale,
            "classes": model.classes,
        }
        write_json(stage / MARKER, description)
