"""Whatever a caller hands to a command, as records with or without labels."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from centerloss.data import index, seen
from centerloss.data.images import AnyImage, ImageFormat, Record, is_image
from centerloss.data.readers import arrays, open_path, reader_of
from centerloss.data.readers.memory import open_memory
from centerloss.data.readers.request import Request
from centerloss.data.source import IN_MEMORY, PARTS, WHOLE, Parts, Source, merge
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.preparation import prepare
from centerloss.report import log

# A path or several, (images, labels[, cameras]), a DataFrame or a Source; or a mapping
# from parts to those. Arrays, tensors and frames are known by what they can do.
Data = Any
Input = PathLike | Image.Image | NDArray[Any] | Source
Inputs = Input | Iterable[Input]


def open_data(data: Data, format: ImageFormat | None = None, **reading: Any) -> Parts:
    """Open any labelled data. `format` is that of the model which the data is for.

    `reading` has the fields of a `Request`: root, pattern, label_column, same_classes.
    """
    parts = _open_labelled(data, _request(True, **reading), "array")
    fingerprint = cache(lambda: [index.fingerprint(next(iter(parts.values())))])

    def finish(part: str, source: Source) -> Source:
        if not source.prepared:  # Parts that are given together are numbered together.
            source = source.numbered_as(fingerprint)
        if part in ("train", "val"):  # Nothing can be learnt from junk or distractors.
            source = source.select(source.labels >= 0, "images with no class")
        return _checked(source, format)

    return parts.changed(finish)


def open_images(images: Inputs, format: ImageFormat, **reading: Any) -> Source:
    """Open images that need no labels, for a model of `format`, keeping their order."""
    images = _plain(images)
    if isinstance(images, np.ndarray) and not _is_one(images, format):
        return _of_batch(images, format)
    single = isinstance(images, str | os.PathLike | Image.Image | np.ndarray | Source)
    items: Any = [images] if single else images
    if not isinstance(items, Iterable):
        raise _not_an_image(images)
    request = _request(False, **reading)
    opened = [_open_one(_plain(item), format, request) for item in items]
    sources: list[Source] = []
    first = 0
    for is_source, group in groupby(opened, lambda item: isinstance(item, Source)):
        members: list[Any] = list(group)
        if not is_source:
            loose = Source.of_images(members, first=first)
            members = [replace(loose, name=loose.origin(0))]
        sources += members
        first += len(members) if is_source else len(loose)
    if not sources:
        raise Error("no images were given")
    return merge(sources)


def paths_in(data: Data) -> list[Path]:
    """The files and folders that `data` names."""
    if isinstance(data, Mapping) and not isinstance(data, Parts):
        return [path for part in data.values() for path in paths_in(part)]
    items = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return [Path(item) for item in items if isinstance(item, str | os.PathLike)]


def _request(
    labelled: bool,
    root: PathLike | None = None,
    pattern: str | None = None,
    label_column: str | int | None = None,
    same_classes: bool | None = None,
) -> Request:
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
    folder = None if root is None else Path(root)
    column = None if label_column is None else str(label_column)
    return Request(labelled, folder, compiled, column, same_classes)


def _open_labelled(data: Data, request: Request, name: str) -> Parts:
    if isinstance(data, Parts | Source):
        return data if isinstance(data, Parts) else Parts.whole(data)
    if isinstance(data, Mapping):
        if not data or not (data.keys() <= set(PARTS) or data.keys() == {WHOLE}):
            raise Error(f"the parts are {list(data)}; they can be {', '.join(PARTS)}")
        opened = {
            k: _open_labelled(v, request, f"{name} ({k})") for k, v in data.items()
        }
        return Parts("the data", {k: partial(v.pick, k) for k, v in opened.items()})
    if not (paths := paths_in(data)):
        parts = open_memory(data, request, name)
        return parts.changed(lambda _, part: part.numbered_as(lambda: [IN_MEMORY]))
    if isinstance(data, tuple | list) and len(paths) < len(data):
        raise Error("give only paths, or (images, labels) with a list of images")
    if len({path.resolve() for path in paths}) < len(paths):
        raise Error("name each source once")
    each = [open_path(path, request) for path in paths]
    for other in each:
        if list(other) != list(each[0]):
            raise Error(
                f"{each[0].name} has the parts {', '.join(each[0])} and {other.name} "
                f"{', '.join(other)}; name their folders one part at a time"
            )
    if len(each) == 1:
        return each[0]
    apart = cache(lambda: _numbered_apart(each, request.same_classes))
    prefixes = [f"{path.stem}/" for path in paths]
    if len(set(prefixes)) < len(paths):
        prefixes = [f"{place + 1}/" for place in range(len(paths))]

    def open_part(part: str) -> Source:
        sources = [parts[part] for parts in each]
        if apart():
            sources = [
                replace(source, classes=[prefix + name for name in source.classes])
                for prefix, source in zip(prefixes, sources, strict=True)
            ]
        return merge(sources)

    return Parts(each[0].name, {part: partial(open_part, part) for part in each[0]})


def _numbered_apart(each: Sequence[Parts], same: bool | None) -> bool:
    """Whether sources that are to be merged use one name for different classes."""
    if same is not None:
        return not same
    classes, numbering = set[str](), set[str]()
    for source in (next(iter(parts.values())) for parts in each):
        if seen.shared_numbers(classes, source.classes):
            same = seen.compare_numberings(numbering, source.numbering())
            if same is None:
                raise seen.unknown_classes(each[0].name, source.name)
            if not same:
                return True
        classes.update(source.classes)
        numbering.update(source.numbering())
    return False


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


def _plain(images: Any) -> Any:
    """A tensor or a DataFrame as an array, and a column of paths as a list."""
    if isinstance(images, Image.Image) or not hasattr(images, "__array__"):
        return images
    array = arrays.as_array(images)
    return array.tolist() if array.ndim == 1 and array.dtype.kind in "OU" else array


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
    any_number = format.is_vector or format.is_deep
    if array.dtype != np.uint8 and not (any_number and array.dtype.kind in "biuf"):
        wanted = "numbers" if any_number else "uint8 values, as its training images had"
        raise Error(f"the array has {array.dtype} values; the model takes {wanted}")
