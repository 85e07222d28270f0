"""A list or CSV file with an image on each row, and perhaps its class."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.data.readers.request import Request
from centerloss.data.readers.splits import divide, part_of
from centerloss.data.readers.tables import (
    Table,
    numbered_lines,
    read_table,
    whole_number,
)
from centerloss.data.source import PARTS, UNLABELLED, WHOLE, Parts, Rows, Source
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
        raise Error(f"{path} has several images on a row; for pairs, use --pairs")
    places: dict[str, int] = {}
    with request.finding_classes():
        places = _find_columns(path, table)
    files, columns = [], {role: _Column(path) for role in places}
    for number, cells in table.rows:
        files.append(cells[table.images[0]])
        for role, place in places.items():
            columns[role].add(cells[place], number)

    def read(rows: Rows) -> Iterator[str]:
        return (files[row] for row in rows)

    labels: Iterable[str | int] = [UNLABELLED] * len(files)
    if "label" in columns:
        labels = _class_names(columns["label"], request.labelled)
    cameras = None
    if "camera" in columns and request.labelled:
        cameras = columns["camera"].read(_camera, "the camera {} has no number")
    source = Source.of(path, labels, files.__getitem__, read, cameras, files=True)
    if "part" not in columns or len(columns["part"].lines) < 2 or not request.labelled:
        return Parts(path, {WHOLE: lambda: source})
    problem = f"{{}} is not one of {', '.join(PARTS)}"
    words = np.array(columns["part"].read(lambda cell: part_of(cell) or None, problem))

    def open_part(word: str) -> Source:
        return source.select(words == word).compact()

    parts = divide(np.unique(words).tolist())
    if not parts:
        raise Error(f"{path}: the parts must be two or more of {', '.join(PARTS)}")
    return Parts(path, {part: partial(open_part, word) for part, word in parts.items()})


class _Column:
    """Its cells, and the line where each different one first stands."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cells: list[str] = []
        self.lines: dict[str, int] = {}

    def add(self, cell: str, line: int) -> None:
        self.cells.append(cell)
        self.lines.setdefault(cell, line)

    def read(self, meaning: Callable[[str], Any], problem: str) -> list[Any]:
        """The `meaning` of each cell. One that has none is a `problem`."""
        meanings = {cell: meaning(cell) for cell in self.lines}
        for cell, line in self.lines.items():
            if meanings[cell] is None:
                raise Error(f"{self.path}, line {line}: {problem.format(repr(cell))}")
        return [meanings[cell] for cell in self.cells]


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


def _class_names(column: _Column, needed: bool) -> list[Any]:
    """Each class spelled one way: 7, 007 and 7.0 are one, if all are numbers."""
    words = [cell for cell in column.lines if whole_number(cell) is None]
    numbered = all(map(_NO_LABEL.fullmatch, words))
    spellings: dict[str, str] = {}

    def meaning(cell: str) -> str | int | None:
        number = whole_number(cell) if numbered else None
        if number is not None:
            return str(number)
        if numbered or not cell:
            return None if needed else UNLABELLED
        name = " ".join(unicodedata.normalize("NFC", cell).split())
        # Single letters of either case are classes of their own in handwriting.
        other = spellings.setdefault(name.casefold(), name)
        if other != name and len(name) > 2 and needed:
            raise Error(
                f"{column.path}, line {column.lines[cell]}: the labels {other!r} and "
                f"{name!r} differ only in case; spell one class one way, and two apart"
            )
        return name

    return column.read(meaning, "the label {} is neither a whole number nor a name")


def _camera(cell: str) -> int | None:
    number = whole_number(re.sub(r"^[^\d+-]+", "", cell))
    return number if number is not None and 0 <= number < 2**31 else None
