"""A list or CSV file with an image on each row, and perhaps its class."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from centerloss.data.readers.request import Request
from centerloss.data.readers.splits import divide, part_of
from centerloss.data.readers.tables import (
    Table,
    numbered_lines,
    read_table,
    whole_number,
)
from centerloss.data.source import UNLABELLED, WHOLE, Parts, Rows, Source
from centerloss.errors import Error

_CLASS = "(label|class|identity|person|subject|category|target|character|vehicle)"
_LABEL_NAMES = ("labels?", f"{_CLASS}name", f"{_CLASS}(s|id|index|idx)?|pid", "name")
_CAMERA_NAMES = "cam|camera|camid|cameraid"
_PART_NAMES = "split|part|partition|set|subset|dataset|usage|phase"
_NO_LABEL = re.compile(r"[-+.,\d\s]*|[-+.,\d]+e[-+]?\d+|nan|#?n/?a|null|none|\?", re.I)


def open_list(path: Path, request: Request) -> Parts | None:
    """None if no line of the file names an image."""
    lines = numbered_lines(path.open("rb"), path)
    table = read_table(lines, path, [request.root or path.parent])
    if table is None:
        return None
    if len(table.images) > 1:
        raise Error(
            f"{path} has several images on a row; if they are pairs, use --pairs"
        )
    columns = {"image": table.images[0]}
    with request.finding_classes():
        columns |= _find_columns(path, table)
    # Each value once, with the line where it first stands.
    met: dict[str, dict[str, int]] = {role: {} for role in columns if role != "image"}
    values: dict[str, list[str]] = {role: [] for role in columns}
    for number, cells in table.rows:
        for role, column in columns.items():
            values[role].append(cells[column])
            if role in met:
                met[role].setdefault(cells[column], number)
    files = values["image"]

    def read(rows: Rows) -> Iterator[str]:
        return (files[row] for row in rows)

    labels: Iterator[str | int] = iter([UNLABELLED] * len(files))
    cameras = None
    with request.finding_classes():
        if "label" in met:
            labels = map(_class_names(path, met["label"]).__getitem__, values["label"])
        if "camera" in met:
            numbers = _camera_numbers(path, met["camera"])
            cameras = [numbers[cell] for cell in values["camera"]]
    source = Source.of(path, labels, files.__getitem__, read, cameras, files=True)
    if len(met.get("part", ())) < 2 or not request.labelled:
        return Parts(path, {WHOLE: lambda: source})
    if not (parts := divide(met["part"])):
        cell = next((c for c in met["part"] if not part_of(c)), [*met["part"]][-1])
        raise Error(
            f"{path}, line {met['part'][cell]}: {cell!r} is not one of train, val, "
            "test, query and gallery, each spelled one way"
        )

    def open_part(name: str) -> Source:
        return source.select(np.array([c == name for c in values["part"]])).compact()

    return Parts(path, {part: partial(open_part, n) for part, n in parts.items()})


def _find_columns(path: Path, table: Table) -> dict[str, int]:
    def named(pattern: str) -> list[int]:
        columns = [
            c for c, name in enumerate(table.header) if re.fullmatch(pattern, name)
        ]
        return [column for column in columns if column not in table.images]

    found: dict[str, int] = {}
    if len(table.others) > 1:
        for role, names in (("camera", _CAMERA_NAMES), ("part", _PART_NAMES)):
            if columns := named(names):
                found[role] = columns[0]
    rest = [column for column in table.others if column not in found.values()]
    if any(table.header):  # A column with no name is a row number.
        rest = [c for c in rest if table.header[c] not in ("", "index")]
    elif path.suffix == ".lst" and (table.images, rest) == ([2], [0, 1]):
        rest = [1]  # MXNet's: a row number, the label and the path.
    choices = next(filter(None, map(named, _LABEL_NAMES)), rest)
    if len(choices) != 1:
        raise Error(
            f"{path}, line {table.line}: "
            + (
                "several columns could be the class; in a header row, call one 'label'"
                if choices
                else "the image has no class; add a column of labels"
            )
        )
    return found | {"label": choices[0]}


def _class_names(path: Path, lines: dict[str, int]) -> dict[str, str]:
    """Numbers are spelled one way, so that 7, 007 and 7.0 are one class."""
    numbers = {cell: whole_number(cell) for cell in lines}
    words = [cell for cell, number in numbers.items() if number is None]
    if not words:
        return {cell: str(number) for cell, number in numbers.items()}
    if "" in lines or all(map(_NO_LABEL.fullmatch, words)):
        cell = "" if "" in lines else words[0]
        raise Error(
            f"{path}, line {lines[cell]}: the label {cell!r} is neither a whole number "
            "nor a name"
        )
    return {cell: unicodedata.normalize("NFC", cell) for cell in lines}


def _camera_numbers(path: Path, lines: dict[str, int]) -> dict[str, int]:
    numbers = {}
    for cell, line in lines.items():
        number = whole_number(re.sub(r"^[^\d+-]+", "", cell))
        if number is None or not 0 <= number < 2**31:
            raise Error(f"{path}, line {line}: the camera {cell!r} has no number")
        numbers[cell] = number
    return numbers
