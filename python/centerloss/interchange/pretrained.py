"""`--weights timm/NAME` and `--weights FILE.onnx`: imports that `train` does itself."""

import tempfile
import warnings
from pathlib import Path

from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.interchange.onnx_import import import_onnx
from centerloss.report import log


def as_run(
    weights: str, backbone: object, format: ImageFormat, folder: Path
) -> Path | None:
    """Import into `folder` the net that `weights` names, if it brings its own layers.

    `backbone` is what the user chose, or None. A ResNet's weights for that backbone
    are read without PyTorch, and are no import.
    """
    path = Path(weights)
    if path.suffix.lower() == ".onnx":
        if backbone is not None:
            raise Error(f"{weights} is a whole net; leave out --backbone")
        try:
            return import_onnx(path, folder).run.path
        except Error as error:
            raise Error(
                f"{error}. Give options to `centerloss import {weights} RUN`, and then "
                "train with `--weights RUN`"
            ) from error
    if backbone is None and weights.startswith("timm/") and not path.exists():
        return _import_timm(weights, format, folder)
    return None


def _import_timm(name: str, format: ImageFormat, folder: Path) -> Path:
    """The net up to its classifier, for images of that size."""
    try:
        import timm
        import torch
    except ImportError:
        raise Error(
            f"{name} needs timm: pip install timm. A plain ResNet loads without it, "
            "with --backbone resnet18 or resnet50"
        ) from None
    if format.is_vector:
        raise Error(f"{name} is for images, and the data is {format}")
    log.info("exporting %s from timm", name)
    size = format.height, format.width
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # The tracer's, on shapes that are fixed anyway.
        path = Path(temporary, f"{name.removeprefix('timm/')}.onnx")
        try:
            known = name.removeprefix("timm/")
            told = timm.get_pretrained_cfg(known, allow_unregistered=False)
            sized = {"img_size": size} if told.fixed_input_size else {}
            model = timm.create_model(
                known, pretrained=True, num_classes=0, exportable=True, **sized
            )
            # The exporter that traces is many times faster, and needs no onnxscript.
            torch.onnx.export(
                model.eval(),
                (torch.zeros(2, 3, *size),),
                path,
                dynamo=False,
                opset_version=17,
                input_names=["images"],
                output_names=["feature"],
                dynamic_axes={"images": {0: "N"}},
            )
        except Exception as error:  # From the Hub's client, timm or PyTorch.
            reason = " ".join(str(error).split())[:300]
            raise Error(f"timm cannot export {name} for {format}: {reason}") from error
        mean = [255 * value for value in told.mean]
        scale = [1 / (255 * value) for value in told.std]
        return import_onnx(path, folder, mean=mean, scale=scale, rgb=True).run.path
