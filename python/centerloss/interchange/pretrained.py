"""Models from timm, and the imports that `train --weights` does by itself."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.files import PathLike, check_output
from centerloss.inference.model import Model
from centerloss.interchange.imported import Size
from centerloss.interchange.onnx_import import import_onnx
from centerloss.run import KIND

_TIMM = "timm/"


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
                f"{error}. Such options belong to `centerloss import {weights} RUN`; "
                "run that first, and then train with `--weights RUN`"
            ) from error
    if backbone is None and is_timm(weights):
        if format.is_vector:
            raise Error(f"{weights} is for images, and the data is {format}")
        return import_timm(weights, folder, size=(format.width, format.height)).run.path
    return None


def is_timm(name: str) -> bool:
    return name.startswith(_TIMM) and not Path(name).exists()


def import_timm(
    name: str, out: PathLike, *, size: Size | None = None, **options: Any
) -> Model:
    """Make the run `out` from timm's model `name`, up to its classifier.

    Images are prepared as timm says, unless `size` or `import_onnx`'s `options` differ.
    """
    try:
        import timm
    except ImportError:
        raise Error(
            f"{name} needs timm: pip install timm. A plain ResNet trains without it, "
            "with --backbone resnet18 or resnet50"
        ) from None
    check_output(Path(out), KIND, options.get("overwrite", False), [])
    known = name.removeprefix(_TIMM)
    with tempfile.TemporaryDirectory() as folder:
        try:
            told = timm.get_pretrained_cfg(known, allow_unregistered=False)
            own = _preparation(told, size)
            sized = {"img_size": own["size"][::-1]} if told.fixed_input_size else {}
            model = timm.create_model(
                known, pretrained=True, num_classes=0, exportable=True, **sized
            )
            shape = told.input_size[0], *own["size"][::-1]
            export_module(model, shape, path := Path(folder, f"{known}.onnx"))
        except Exception as error:  # From the Hub's client, timm or PyTorch.
            reason = " ".join(str(error).split())[:300]
            raise Error(f"timm cannot give {name}: {reason}") from error
        return import_onnx(path, out, **own | options)


def _preparation(told: Any, size: Size | None) -> dict[str, Any]:
    own: dict[str, Any] = {"rgb": True, "mean": [255 * value for value in told.mean]}
    own["scale"] = [1 / (255 * value) for value in told.std]
    if size is not None:
        return own | {"size": (size, size) if isinstance(size, int) else size}
    _, height, width = told.input_size
    return own | {
        "size": (width, height),
        "resize": (int(width / told.crop_pct), int(height / told.crop_pct)),
        "fit": "stretch" if told.crop_mode == "squash" else "crop",
        "resample": told.interpolation,
    }


def export_module(model: Any, shape: tuple[int, ...], path: Path) -> None:
    """By the exporter that traces, which is many times faster than the newer one."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about shapes, which are fixed here.
        torch.onnx.export(
            model.eval(),
            (torch.zeros(2, *shape),),
            path,
            dynamo=False,
            opset_version=17,
            input_names=["images"],
            output_names=["feature"],
            dynamic_axes={"images": {0: "N"}},
        )
