"""Starting weights that are not a run's: Caffe models, and PyTorch's as safetensors."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.numpy

from centerloss import backbones
from centerloss.backbones.base import Pretrained
from centerloss.errors import Error
from centerloss.nets.filling import fill
from centerloss.nets.head import NECK
from centerloss.nets.weights import Weights, read_weights, sizes
from centerloss.recipe import Recipe
from centerloss.report import log

_FILE, _CONFIG = "model.safetensors", "config.json"
_SUFFIXES = (".safetensors", ".caffemodel", ".h5", ".pt", ".pth", ".bin", ".onnx")


def starting_weights(recipe: Recipe, channels: int) -> Pretrained:
    """Read a .caffemodel, a .safetensors file or its folder, or a model on the Hub."""
    source = recipe.weights
    if (path := _locate(source)).suffix.lower() != ".safetensors":
        return Pretrained(read_weights(path))
    if (backbone := backbones.ALL.get(recipe.backbone_name)) is None:
        raise Error(f"{source} is from PyTorch; name the --backbone that it is for")
    try:
        tensors = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError) as error:
        raise Error(f"cannot read {path} as float32 or float16: {error}") from error
    config = _read_config(path)
    try:
        found = backbone.from_pytorch(tensors, config, channels)
    except ValueError as error:
        raise Error(f"cannot start from {source}: {error}") from error
    if not config:
        log.warning(
            "%s has no %s to say what net it is for, so it is taken to be a plain %s, "
            "as --backbone says",
            *(source, _CONFIG, backbone.name),
        )
    return found


def copy_weights(
    weights: Weights, net: Any, head: Collection[str], source: str
) -> list[str]:
    """Fill all of `net` but `head` by layer name, and return those left unfilled."""
    copied, fresh = 0, []
    for name, blobs in net.params.items():
        if name in head:
            continue
        if sizes(blobs) == sizes(weights.get(name, [])):
            fill(blobs, weights[name])
            copied += 1
        # The last layers go by the feature's width.
        elif name not in weights or name.startswith(("feature", NECK)):
            fresh.append(name)
        else:
            ours = [tuple(blob.shape) for blob in blobs]
            theirs = [values.shape for values in weights[name]]
            raise Error(
                f"layer {name} has the shapes {theirs} in {source} but {ours} here; "
                "use the backbone, width and colours that those weights were made "
                "for, or `--weights none`"
            )
    if not copied:
        raise Error(f"{source} has no layer of this backbone; the names must match")
    if fresh:
        log.info("not from %s, so starting at random: %s", source, ", ".join(fresh))
    return fresh


def _locate(source: str) -> Path:
    path = Path(source)
    if path.is_dir():
        if not (path / _FILE).is_file():
            raise Error(f"{source} is not a run, and has no {_FILE}")
        return path / _FILE
    if path.exists():
        return path
    if path.suffix in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise Error(f"the weights {source} do not exist")
    return _download(source)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        with suppress(EntryNotFoundError):
            hf_hub_download(name, _CONFIG)  # It lands beside the weights.
        return Path(hf_hub_download(name, _FILE))
    except Exception as error:  # Its HTTP client's errors share no base class.
        raise Error(
            f"{name} is not a file here, and fetching its {_FILE} from Hugging Face "
            f"failed ({str(error).strip().splitlines()[0]}). Give --weights a local "
            "file, or `none`"
        ) from error


def _read_config(weights: Path) -> dict[str, Any]:
    path = weights.with_name(_CONFIG)
    if weights.name != _FILE or not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Error(f"cannot read {path}: {error}") from error
