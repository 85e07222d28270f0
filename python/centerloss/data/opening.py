"""Whatever a caller hands to a command, as records with or without labels."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from centerloss.data import prepare
from centerloss.data.images import AnyImage, ImageFormat, Record, is_image
from centerloss.data.readers import arrays, open_path, reader_of
from centerloss.data.readers.request import Request
from centerloss.data.source import (
    NO_CAMERA,
    PARTS,
    UNLABELLED,
    WHOLE,
    Parts,
    Rows,
    Source,
    merge,
)
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.report import log

_Whole = PathLike | Sequence[PathLike] | tuple[NDArray[Any], ArrayLike] | Source
Data = _Whole | Mapping[str, _Whole]
Input = PathLike | Image.Image | NDArray[Any] | Source
Inputs = Input | Iterable[Input]


def open_data(
    data: Data,
    format: ImageFormat | None = None,
    root: PathLike | None = None,
    pattern: str | None = None,
) -> Parts:
    """Open labelled data: paths, (array, labels), or a mapping from parts to those.

    `format` is that of the model which the data is for.
    """
    parts = _open_labelled(data, _request(True, root, pattern))

    def open_part(part: str) -> Source:
        source = parts[part]
        if part in ("train", "val"):  # Nothing can be learnt from junk or distractors.
            source = source.select(source.labels >= 0, "images with no class")
        return _checked(source, format)

    return Parts(parts.name, {part: partial(open_part, part) for part in parts})


def open_images(
    images: Inputs,
    format: ImageFormat,
    root: PathLike | None = None,
    pattern: str | None = None,
) -> Source:
    """Open images that need no labels, for a model of `format`, keeping their order."""
    if isinstance(images, np.ndarray) and not _is_one(images, format):
        return _of_batch(images, format)
    single = isinstance(images, str | os.PathLike | Image.Image | np.ndarray | Source)
    items: Any = [images] if single else images
    if not isinstance(items, Iterable):
        raise _not_an_image(images)
    request = _request(False, root, pattern)
    opened = [_open_one(item, format, request) for item in items]
    sources: list[Source] = []
    first = 0
    for is_source, group in groupby(opened, lambda item: isinstance(item, Source)):
        members: list[Any] = list(group)
        sources += members if is_source else [of_images(members, first=first)]
        first += len(members)
    if not sources:
        raise Error("no images were given")
    return merge(sources)


def of_images(
    images: Sequence[AnyImage], name: str = "image", first: int = 0
) -> Source:
    """Files are known by their paths, and other images by `name` and their place."""

    def origin(row: int) -> str:
        image = images[row]
        return image if isinstance(image, str) else f"{name}#{first + row}"

    def read(rows: Rows) -> Iterator[AnyImage]:
        return (images[row] for row in rows)

    labels, cameras = (
        np.full(len(images), v, np.int32) for v in (UNLABELLED, NO_CAMERA)
    )
    is_file = np.array([isinstance(image, str) for image in images])
    return Source(origin(0), [], labels, origin, read, cameras, is_file)


def paths_in(data: Data) -> list[Path]:
    """The files and folders that `data` names."""
    if isinstance(data, Mapping):
        return [path for part in data.values() for path in paths_in(part)]
    items = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return [Path(item) for item in items if isinstance(item, str | os.PathLike)]


def _request(labelled: bool, root: PathLike | None, pattern: str | None) -> Request:
    try:
        compiled = None if pattern is None else re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise Error(
            f"the pattern '{pattern}' is no regular expression: {error}"
        ) from None
    if compiled and compiled.groups <= ("camera" in compiled.groupindex):
        raise Error(
            f"the pattern '{pattern}' needs a group for the class, as in '(.+)_\\d+'"
        )
    return Request(labelled, None if root is None else Path(root), compiled)


def _open_labelled(data: Any, request: Request) -> Parts:
    if isinstance(data, Parts):
        return data
    if isinstance(data, Mapping):
        if not data or not (data.keys() <= set(PARTS) or data.keys() == {WHOLE}):
            raise Error(f"the parts are {list(data)}; they can be {', '.join(PARTS)}")
        opened = {part: _open_labelled(one, request) for part, one in data.items()}
        return Parts("the data", {k: partial(v.pick, k) for k, v in opened.items()})
    paths = paths_in(data)
    if not paths:
        source = data if isinstance(data, Source) else _of_arrays(data)
        return Parts(source.name, {WHOLE: lambda: source})
    if len({path.resolve() for path in paths}) < len(paths):
        raise Error("name each source once")
    each = [open_path(path, request) for path in paths]
    for other in each:
        if list(other) != list(each[0]):
            raise Error(
                f"{each[0].name} has the parts {', '.join(each[0])} and {other.name} "
                f"{', '.join(other)}; name their folders one part at a time"
            )

    def open_part(part: str) -> Source:
        return merge([parts[part] for parts in each])

    return Parts(each[0].name, {part: partial(open_part, part) for part in each[0]})


def _of_arrays(data: Any) -> Source:
    try:
        values, labels = data if isinstance(data, Sequence) else ()
        values = np.asarray(values)
    except ValueError:
        raise Error(
            "the data must be a path, several paths, or (array, labels)"
        ) from None
    return arrays.of_array(values, labels)


def _checked(source: Source, format: ImageFormat | None) -> Source:
    if not len(source):
        raise Error(f"{source.name} holds no images")
    if format is None:
        return source
    # Resizing twice gives other pixels than the net was trained on.
    if source.prepared and source.format and not format.takes(source.format):
        raise Error(
            f"{source.name} was converted to {source.format}, but the model takes "
            f"{format}; give the original images, or convert them with `--like RUN`"
        )
    for reason, count in source.skipped.items():
        log.warning("%s: skipped %s: %s", source.name, reason, f"{count:,}")
    return source


def _open_one(item: Any, format: ImageFormat, request: Request) -> Source | AnyImage:
    if isinstance(item, Source | Image.Image):
        return item
    if isinstance(item, np.ndarray):
        if not _is_one(item, format):
            return _of_batch(item, format)
        _check_type(item, format)
        return Record(item) if format.is_vector else item
    if not isinstance(item, str | os.PathLike):
        raise _not_an_image(item)
    name = os.fspath(item)
    if (is_image(name) and not os.path.isdir(name)) or not reader_of(Path(name)):
        return str(name)
    return _checked(open_path(Path(name), request).pick(), format)


def _not_an_image(item: object) -> Error:
    return Error(
        f"an image is a path, a PIL image or a NumPy array, not {type(item).__name__}"
    )


def _is_one(array: NDArray[Any], format: ImageFormat) -> bool:
    return array.ndim == 1 if format.is_vector else prepare.is_one_image(array)


def _of_batch(array: NDArray[Any], format: ImageFormat) -> Source:
    _check_type(array, format)
    if array.ndim == 3 and len(array) == format.channels == 3:
        raise Error(
            f"an array of shape {array.shape} could be one colour image or three grey "
            "ones; give (rows, columns, 3) for the first, or a list for the second"
        )
    return arrays.of_array(array)


def _check_type(array: NDArray[Any], format: ImageFormat) -> None:
    any_number = format.is_vector or format.white
    if array.dtype != np.uint8 and not (any_number and array.dtype.kind in "biuf"):
        wanted = "numbers" if any_number else "uint8 values, as its training images had"
        raise Error(f"the array has {array.dtype} values; the model takes {wanted}")
