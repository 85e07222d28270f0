"""Whatever a caller hands to a trained model, as a Source."""

import os
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from centerloss.data import dataset, folders, gnt, idx
from centerloss.data.discover import find_splits, open_source
from centerloss.data.images import ImageFormat
from centerloss.data.source import Sample, Source, merge
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.report import log

Input = PathLike | Image.Image | NDArray[np.uint8]
Inputs = Input | Iterable[Input]


def open_labelled(path: Path, format: ImageFormat) -> Source:
    """Open labelled data for a net that takes `format`."""
    source = open_source(path)
    # Resizing twice gives other pixels than the net was trained on.
    if (path / dataset.MARKER).is_file() and source.format != format:
        raise Error(
            f"{path} was converted to {source.format}, but the model takes {format}; "
            "give the original images, or convert them with `--like RUN`"
        )
    for reason, count in source.skipped.items():
        log.warning("%s: skipped %s: %s", path, reason, f"{count:,}")
    return source


def open_inputs(inputs: Inputs, format: ImageFormat) -> Source:
    """Open images that need no labels, keeping their order."""
    one_array = isinstance(inputs, np.ndarray) and (
        inputs.ndim == 2 or (inputs.ndim == 3 and inputs.shape[2] in (3, 4))
    )
    single = one_array or isinstance(inputs, str | os.PathLike | Image.Image)
    items: Any = [inputs] if single else inputs
    opened = [_open(item, format) for item in items]
    sources: list[Source] = []
    for is_source, group in groupby(opened, lambda item: isinstance(item, Source)):
        members: list[Any] = list(group)
        sources += members if is_source else [_unlabelled(members)]
    if not sources:
        raise Error("no images were given")
    return merge(sources)


def _unlabelled(images: list[Path] | list[Image.Image]) -> Source:
    return Source(Counter({"": len(images)}), lambda: (Sample("", i) for i in images))


def _open(item: Input, format: ImageFormat) -> Source | Path | Image.Image:
    if isinstance(item, Image.Image):
        return item
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or item.ndim < 2 or item.shape[2:] not in _COLOURS:
            raise Error(
                f"an image is a {item.dtype} array of shape {item.shape}; it must be "
                "uint8, and (rows, columns) or (rows, columns, 3) in RGB"
            )
        return Image.fromarray(item[..., 0] if item.shape[2:] == (1,) else item)
    path = Path(item)
    if not path.is_dir():
        name = path.name.lower()
        is_list = name.endswith((".txt", ".csv", ".tsv", ".lst"))
        if not (
            is_list or gnt.is_gnt(name) or gnt.is_download(name) or idx.is_idx(name)
        ):
            return path
    elif files := list(folders.image_files(path)):
        return _unlabelled(files)
    elif splits := find_splits(path):
        raise Error(f"{path} has several parts; name one, such as {splits['train']}")
    return open_labelled(path, format)


_COLOURS = ((), (1,), (3,), (4,))
