"""The grammar of every text file that names images: lists, CSV files and pairs.

Caffe's own tools read a narrower one in C++: a path, and then a number.
"""

import csv
import io
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

from centerloss.data.images import is_image
from centerloss.data.readers.trees import prefix_of
from centerloss.errors import Error

SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
Line = tuple[int, str]
_SEPARATORS = "\t;,| "  # From the least likely to be part of a cell.
_MAX_TITLES, _MAX_LINE = 100, 100_000
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,30})(?:[.,]0*)?")
# From a million on, a spreadsheet that writes an exponent may have dropped digits.
_EXPONENT = re.compile(r"-?\d(\.\d*)?[eE]\+0[0-5]")
_IMAGE_HEADING = re.compile(r"(image|img|file|path|photo|picture|name|id|first)+\d?")


class Listing(NamedTuple):
    name: object
    header: list[str]  # As written; empty if there is none.
    columns: list[list[str]]  # Those of `images` hold whole paths.
    images: list[int]
    lines: Sequence[int]  # Of each row.

    @property
    def others(self) -> dict[int, str]:
        """The `heading` of each column that holds something, and no images."""
        return {
            place: heading(self.header[place]) if self.header else ""
            for place, cells in enumerate(self.columns)
            if place not in self.images and any(cells)
        }

    def fault(self, row: int, problem: str) -> Error:
        return Error(f"{self.name}, line {self.lines[row]}: {problem}")


def heading(cell: str) -> str:
    """Only its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", cell.lower())


def numbered_lines(file: IO[bytes], name: object) -> Iterator[Line]:
    """The lines that are not blank, without the empty cells at their ends."""
    try:
        with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
            for number, raw in enumerate(text, 1):
                if "\0" in raw:
                    raise UnicodeError
                if line := raw.rstrip(" \t\n,;|\xa0").lstrip(" "):
                    yield number, line
    except UnicodeError:
        raise Error(f"{name} is not UTF-8 text; if it is a list, save it so") from None


def whole_number(cell: str) -> int | None:
    """Of "7", "007", a spreadsheet's "7.0", and NumPy's "7.000e+00"."""
    if match := _WHOLE_NUMBER.fullmatch(cell):
        return int(match[1])
    whole = _EXPONENT.fullmatch(cell) and float(cell).is_integer()
    return int(float(cell)) if whole else None


def splitter(line: str) -> Callable[[str], list[str]]:
    """Splits at the separator that this line of names and numbers has."""
    return partial(_split_at, next((s for s in _SEPARATORS if s in line), " "))


def read_listing(
    lines: Iterable[Line], name: object, roots: Sequence[Path]
) -> Listing | None:
    """Take the columns from the first line that names an image. None if none does.

    Paths may hold spaces and commas, so a line is split in whichever way leaves the
    name of a file under one of `roots`.
    """
    find = partial(_find, [prefix_of(root) for root in roots])
    stream, comments, titles = iter(lines), list[Line](), list[Line]()

    def fault(number: int, line: str) -> Error:
        return Error(
            f"{name}, line {number}: {line[:200]!r} names no image that exists, or has "
            f"other columns than the first row. Images are looked for in {roots[0]}; "
            "--root names another folder"
        )

    for number, line in stream:
        if len(titles) > _MAX_TITLES or len(line) > _MAX_LINE:  # Other kinds of text.
            return None
        split, first, images = _layout(line, find)
        if images and (line[0] != "#" or images[0] == 0):
            break
        if line[0] != "#" and any(map(is_image, re.split(r'[\s,;|"]', line))):
            raise fault(number, line)
        (comments if line[0] == "#" else titles).append((number, line))
    else:
        return None

    above = (titles or comments or [(0, "")])[-1]
    header = split(above[1].lstrip("# "))
    if len(header) < len(first):
        header = []
    elif not is_image(first[images[0]]) and any(map(str.isdecimal, header)):
        raise fault(*above)  # No header, but a row whose file is missing.
    elif not titles or not re.search(r"[\t;,|]", above[1]):
        # Any title or comment splits into words; a header names the images' column.
        names_images = _IMAGE_HEADING.fullmatch(heading(header[images[0]]))
        header = header if names_images and len(header) == len(first) else []
    width = len(header or first)
    columns, numbers = [list[str]() for _ in range(width)], []
    for row, text in chain(comments, [(number, line)], stream):
        for each in (split, *_SPLITTERS):
            cells = each(text)
            cells += [""] * (width - len(cells))
            for column in images:
                cells[column] = find(cells[column])
            if len(cells) == width and all(cells[column] for column in images):
                break
        else:
            if text[0] == "#":
                continue
            raise fault(row, text)
        if text[0] == "#" and images[0] and cells[0] != "#":
            if cells[0][1] == " ":
                continue
            raise Error(
                f"{name}, line {row}: {cells[0]!r} could be a cell or the start of a "
                "comment; put the cell in quotes, or a space after the #"
            )
        numbers.append(row)
        for place, cell in enumerate(cells):
            columns[place].append(cell if place in images else sys.intern(cell))
    return Listing(name, header, columns, images, numbers)


def _layout(
    line: str, find: Callable[[str], str]
) -> tuple[Callable[[str], list[str]], list[str], list[int]]:
    """How to split `line`, its cells, and which of them are images, if any are."""
    for split in _SPLITTERS:
        cells = split(line)
        images = [c for c, cell in enumerate(cells) if is_image(cell)] or [
            c
            for c, cell in enumerate(cells)
            if not cell.lower().endswith(SUFFIXES) and find(cell)
        ]
        if images and all(find(cells[column]) for column in images):
            return split, cells, images
    return split, [], []


def _find(starts: list[str], cell: str) -> str:
    name = cell.replace("\\", "/")
    if name[:1] == "/" and os.path.isfile(name):
        return name
    # Caffe joins the root and the name as text, so "/a.png" is common.
    forms = [name.lstrip("/")]
    if not name.isascii():  # Accents may be composed here and decomposed on the disk.
        forms += [unicodedata.normalize(form, forms[0]) for form in ("NFC", "NFD")]
    return next(filter(os.path.isfile, (s + f for s in starts for f in forms)), "")


def _split_at(separator: str, line: str) -> list[str]:
    if '"' not in line:
        cells = line.split(None if separator == " " else separator)
    else:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:  # A cell too long for any name.
            return []
    return [cell.strip() for cell in cells]


def _path_first(line: str) -> list[str]:
    """A path with anything in it, and one word after it."""
    gap = max(map(line.rfind, _SEPARATORS))
    return [line[:gap].strip(_SEPARATORS), line[gap + 1 :]] if gap > 0 else []


def _path_last(line: str) -> list[str]:
    return line.split(None, 1) if is_image(line) else []


_SPLITTERS: tuple[Callable[[str], list[str]], ...] = (
    *(partial(_split_at, separator) for separator in _SEPARATORS),
    _path_first,
    _path_last,
)
