"""Starting weights: PyTorch ResNets in safetensors form, and Caffe models."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from centerloss.errors import Error
from centerloss.nets.head import NECK
from centerloss.nets.weights import Weights, read_weights
from centerloss.report import log

_BLOCK = re.compile(r"layer\d_\d+_")
_FILE, _CONFIG = "model.safetensors", "config.json"
# The settings of timm and of transformers that change a ResNet and not its tensors.
_PLAIN = {
    "model_args": {},
    "hidden_act": "relu",
    "downsample_in_bottleneck": False,
    "downsample_in_first_stage": False,
}
_SUFFIXES = (".safetensors", ".caffemodel", ".h5", ".pt", ".pth", ".bin")


def read_pretrained(source: str, channels: int) -> Weights:
    """Read a .caffemodel, a .safetensors file or its folder, or a model on the Hub."""
    path = Path(source)
    if path.is_dir():
        path /= _FILE
        if not path.is_file():
            raise Error(f"{source} is not a run, and has no {_FILE}")
    elif not path.exists():
        if path.suffix in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
            raise Error(f"the weights {source} do not exist")
        path = _download(source)
    if path.suffix.lower() != ".safetensors":
        return read_weights(path)
    _check_plain(path, source)
    try:
        return _from_pytorch(safetensors.numpy.load_file(path), channels)
    except (safetensors.SafetensorError, TypeError) as error:
        raise Error(f"cannot read {path} as float32 or float16: {error}") from error
    except (KeyError, ValueError, IndexError) as error:
        raise Error(
            f"{source} is not a plain ResNet from timm, torchvision or transformers"
        ) from error


def copy_weights(
    weights: Weights, net: Any, head: Collection[str], source: str
) -> list[str]:
    """Fill all of `net` but `head` by layer name, and return those left unfilled."""
    copied, fresh = 0, []
    for name, blobs in net.params.items():
        if name in head:
            continue
        if name not in weights:
            fresh.append(name)
            continue
        ours = [tuple(blob.shape) for blob in blobs]
        theirs = [values.shape for values in weights[name]]
        if list(map(_squeezed, ours)) == list(map(_squeezed, theirs)):
            for blob, values in zip(blobs, weights[name], strict=True):
                blob.data[...] = values.reshape(tuple(blob.shape))
            copied += 1
        elif name.startswith(("feature", NECK)):  # They go by the feature's width.
            fresh.append(name)
        else:
            raise Error(
                f"layer {name} has the shapes {theirs} in {source} but {ours} here; "
                "use the backbone, width and colours that those weights were made "
                "for, or `--weights none`"
            )
    if not copied:
        raise Error(f"{source} has no layer of this backbone; the names must match")
    blocks = set(filter(_BLOCK.match, weights))
    if blocks and (odd := sorted(blocks ^ set(filter(_BLOCK.match, net.params)))):
        raise Error(f"{source} is another kind of ResNet: only one has {odd[0]}")
    if fresh:
        log.info("not from %s, so starting at random: %s", source, ", ".join(fresh))
    return fresh


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Old Caffe models pad every shape to four axes."""
    return [length for length in shape if length != 1]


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


def _check_plain(path: Path, source: str) -> None:
    """Some ResNets have a plain one's tensors and compute something else with them.

    Only their configuration tells, or failing that their name.
    """
    config, beside = {}, path.with_name(_CONFIG)
    if path.name == _FILE and beside.is_file():
        try:
            config = dict(json.loads(beside.read_bytes()))
        except (ValueError, TypeError) as error:
            raise Error(f"cannot read {beside}: {error}") from error
    name = config.get("architecture")
    odd = [key for key, plain in _PLAIN.items() if config.get(key, plain) != plain]
    if name and not re.fullmatch(r"(\w+_)?resnet\d+(_v1b)?", str(name)):
        odd.append(name)
    if not name:
        odd += re.findall(r"resnet(?:blur|aa)\d+", " ".join(Path(source).parts[-2:]))
    if odd:
        raise Error(
            f"{source} is not a plain ResNet ({odd[0]}), so this net would compute "
            "other features with its weights"
        )


def _from_pytorch(tensors: dict[str, NDArray[Any]], channels: int) -> Weights:
    modules: dict[str, dict[str, NDArray[Any]]] = {}
    for key, values in tensors.items():
        module, _, kind = _torchvision_name(key).rpartition(".")
        modules.setdefault(module.replace(".", "_"), {})[kind] = values
    weights: Weights = {}
    for name, module_tensors in modules.items():
        if "running_mean" in module_tensors:
            # Caffe stores sums of the statistics, and what to divide them by.
            statistics = [module_tensors[f"running_{s}"] for s in ("mean", "var")]
            weights[name] = [*statistics, np.ones(1)]
            name += "_scale"
        weights[name] = [
            module_tensors[kind]
            for kind in ("weight", "bias")
            if kind in module_tensors
        ]
    first = weights["conv1"][0].astype(np.float32)
    if channels == 1:  # Summed filters see grey as they saw it in all three colours.
        weights["conv1"] = [first.sum(axis=1, keepdims=True)]
    else:  # Caffe's colours are in the order B, G, R.
        weights["conv1"] = [first[:, ::-1]]
    return weights


def _torchvision_name(key: str) -> str:
    """The name that timm and torchvision give to a tensor of transformers' ResNet."""
    match = re.fullmatch(
        r"(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d)\.layers\.(\d+)\."
        r"(?:layer\.(\d)|(shortcut)))\.(convolution|normalization)\.(\w+)",
        key,
    )
    if match is None:
        return key
    stage, block, index, shortcut, module, kind = match.groups()
    is_norm = module == "normalization"
    if shortcut:
        name = f"downsample.{int(is_norm)}"
    else:
        name = f"{'bn' if is_norm else 'conv'}{int(index or 0) + 1}"
    return (f"layer{int(stage) + 1}.{block}." if stage else "") + f"{name}.{kind}"
