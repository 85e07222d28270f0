"""NumPy arrays of images or of plain vectors, in memory or in .npz and .npy files."""

import re
from collections.abc import Iterator
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from centerloss.data.images import VECTOR, AnyImage, ImageFormat, Record
from centerloss.data.readers.request import Request
from centerloss.data.readers.splits import divide, part_of
from centerloss.data.source import UNLABELLED, WHOLE, Parts, Rows, Source
from centerloss.errors import Error

_LABEL_KEY = re.compile(r"label|target|identit|pid|(?<![a-z])y(?![a-z])", re.I)


def of_array(
    values: NDArray[Any],
    labels: ArrayLike | None = None,
    cameras: ArrayLike | None = None,
    name: object = "array",
) -> Source:
    """`values` is (N, D) for vectors, or N images with their channels first or last."""
    if values.ndim == 4 and values.shape[3] not in (1, 3, 4):
        values = values.transpose(0, 2, 3, 1)
    if (
        values.dtype.kind not in "biuf"
        or values.ndim not in (2, 3, 4)
        or values.shape[3:] not in ((), (1,), (3,), (4,))
        or not values.size
    ):
        raise Error(
            f"{name} has {values.dtype} values of shape {values.shape}; it must have "
            "numbers as (N, D) for vectors, or (N, rows, columns[, RGB]) for images"
        )
    count, vectors = len(values), values.ndim == 2

    def read(rows: Rows) -> Iterator[AnyImage]:
        return (Record(values[row]) if vectors else values[row] for row in rows)

    source = Source.of(
        name,
        [UNLABELLED] * count,
        lambda row: f"{name}#{row}",
        read,
        format=ImageFormat(values.shape[1], 1, 1, VECTOR) if vectors else None,
    )
    return source if labels is None else with_labels(source, labels, cameras)


def with_labels(source: Source, labels: Any, cameras: Any = None) -> Source:
    if cameras is not None:
        cameras = _column(cameras, len(source), f"the cameras of {source.name}", "iu")
    return source.labelled(_labels(labels, len(source), source.name), cameras)


def as_array(values: Any) -> NDArray[Any]:
    """Also of a PyTorch tensor, wherever it lies, and of a sparse matrix."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
    try:
        return np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    except ValueError as error:
        raise Error(f"the data is no array: {error}") from None


def open_file(path: Path, request: Request) -> Parts:
    """Keys such as x_train and test_labels divide an .npz into parts."""
    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            arrays = {"": np.asarray(loaded)}
        else:
            with loaded:
                arrays = {key: np.asarray(value) for key, value in loaded.items()}
    except Exception as error:  # NumPy raises many kinds on a damaged header.
        raise Error(
            f"{path} is damaged, or holds Python objects where arrays of numbers or of "
            f"text belong ({str(error)[:100]})"
        ) from error

    def open_part(word: str) -> Source:
        own = {k: v for k, v in arrays.items() if word in ("", part_of(k))}
        return _of_arrays(own, f"{path} ({word})" if word else path, request)

    parts = divide(filter(None, map(part_of, arrays))) or {WHOLE: ""}
    return Parts(path, {part: partial(open_part, word) for part, word in parts.items()})


def _of_arrays(
    arrays: dict[str, NDArray[Any]], name: object, request: Request
) -> Source:
    def only(keys: list[str], what: str) -> NDArray[Any]:
        if len(keys) != 1:
            listed = ", ".join(f"{key} {value.shape}" for key, value in arrays.items())
            raise Error(
                f"{name} holds {listed.strip() or 'nothing'}, and must hold one "
                f"array of {what}, as from numpy.savez(file, images=..., labels=...)"
            )
        return arrays[keys[0]]

    named = [key for key in arrays if _LABEL_KEY.search(key)]
    wide = [k for k, v in arrays.items() if v.ndim > 1 and v.size > len(v)]
    values = only([key for key in wide if key not in named], "images or vectors")
    columns = [k for k, v in arrays.items() if v.shape[:1] == values.shape[:1]]
    cameras = [key for key in columns if "cam" in key.lower()]
    rest = [key for key in columns if key not in (*wide, *cameras)]
    with request.finding_classes():
        keys = [k for k in named if k in columns] or named or rest
        if request.label_column is not None:
            keys = [key for key in columns if key == request.label_column]
        labels = only(keys, "labels (or --label-column must name it)")
        return of_array(values, labels, arrays[cameras[0]] if cameras else None, name)
    return of_array(values, name=name)


def _labels(labels: ArrayLike, count: int, name: object) -> NDArray[Any] | list[str]:
    column = _column(labels, count, f"the labels of {name}", "biufUSO")
    if column.dtype.kind == "O":
        for row, label in enumerate(column.tolist()):
            if not isinstance(label, str | bytes | Real) or label != label:
                raise Error(f"{name}#{row}: the label {label} is no name or number")
        column = _column(column.tolist(), count, f"the labels of {name}", "biufUS")
    if column.dtype.kind == "S":
        return [text.decode(errors="surrogateescape") for text in column.tolist()]
    if column.dtype.kind == "U":
        return list(column.tolist())
    if column.dtype.kind == "f":
        if (bad := ~(np.abs(column) < 2**53) | (column != np.trunc(column))).any():
            raise Error(f"{name}: the label {column[bad][0]} is not a whole number")
        return column.astype(np.int64)
    return column


def _column(values: ArrayLike, count: int, what: str, kinds: str) -> NDArray[Any]:
    column = as_array(values)
    if column.shape not in ((count,), (count, 1)) or column.dtype.kind not in kinds:
        raise Error(
            f"{what} are {column.dtype} of shape {column.shape}; there must be one "
            f"for each of the {count:,} rows"
        )
    return column.ravel()
