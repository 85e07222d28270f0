"""Labelled data that a Python caller holds: (images, labels), or a DataFrame."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from centerloss.data.images import is_image
from centerloss.data.readers import arrays, lists, reid
from centerloss.data.readers.request import Request
from centerloss.data.readers.tables import Listing
from centerloss.data.source import Parts, Source
from centerloss.errors import Error


def open_memory(data: Any, request: Request, name: str) -> Parts:
    if hasattr(data, "columns"):
        return _of_frame(data, request, name)
    if not isinstance(data, Sequence) or len(data) not in (2, 3):
        raise Error(
            "the data must be a path, several paths, (images, labels) or a DataFrame, "
            f"not {type(data).__name__}"
        )
    return Parts.whole(arrays.with_labels(_images(data[0], request, name), *data[1:]))


def _images(values: Any, request: Request, name: str) -> Source:
    """An array or tensor; or a column of paths, PIL images or arrays of any sizes."""
    if not isinstance(values, Sequence):
        values = arrays.as_array(values)
        if values.ndim != 1 or values.dtype.kind not in "OU":
            return arrays.of_array(values, name=name)
    items = [
        os.path.abspath(os.path.join(request.root or "", item))
        if isinstance(item, str | os.PathLike)
        else item
        if isinstance(item, Image.Image)
        else arrays.as_array(item)
        for item in values
    ]
    shapes = {getattr(item, "shape", None) for item in items}
    if None in shapes or (len(shapes) > 1 and min(map(len, shapes)) > 1):  # type: ignore[arg-type]
        return Source.of_images(items, name)
    return arrays.of_array(arrays.as_array(items), name=name)


def _of_frame(frame: Any, request: Request, name: str) -> Parts:
    """A column of images, or else each column without a role is a value of a vector."""
    header, images = [str(key) for key in frame.columns], []
    values = [frame[key].to_numpy() for key in frame.columns]
    if not len(frame):
        raise Error(f"the DataFrame of {name} has no rows")
    for place, first in enumerate(column[0] for column in values):
        path = isinstance(first, str | os.PathLike) and is_image(os.fspath(first))
        if path or isinstance(first, Image.Image | np.ndarray | list):
            images.append(place)
    if len(images) > 1:
        raise Error(f"the DataFrame has {len(images)} columns of images; keep one")
    # Only what could have a role is spelled out, for there may be many values.
    cells = [
        [str(v) if v == v and v is not None else "" for v in np.asarray(c).tolist()]
        if place not in images and lists.may_have_role(header[place], place, request)
        else ["?"]
        for place, c in enumerate(values)
    ]
    listing = Listing("the DataFrame", header, cells, images, range(1, len(frame) + 1))
    if images:
        source = _images(list(values[images[0]]), request, name)
    else:
        roles = lists.find_roles(listing, request, needs_class=True).values()
        kept = {header[c]: v for c, v in enumerate(values) if c not in roles}
        if text := [key for key, v in kept.items() if v.dtype.kind not in "biuf"]:
            raise Error(f"the DataFrame's column {text[0]!r} holds no numbers; drop it")
        source = _images(np.transpose(list(kept.values())), request, name)
    files = [source.origin(row) for row in np.flatnonzero(source.is_file).tolist()]
    named = reid.read_names(files) if len(files) == len(source) else None
    return lists.label_by_columns(source, listing, request, named)
