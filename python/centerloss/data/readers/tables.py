"""The grammar of every text file that names images: lists, CSV files and pairs.

Caffe's own tools read a narrower one in C++: a path, and then a number.
"""

import csv
import io
import os
import re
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
_MARKS = "\t;,| "  # Between cells, from the least likely to be part of one.
_MAX_TITLES, _MAX_LINE = 100, 100_000
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,30})(?:[.,]0*)?")
# From a million on, a spreadsheet that writes an exponent may have dropped digits.
_EXPONENT = re.compile(r"-?\d(\.\d*)?[eE]\+0[0-5]")


class Table(NamedTuple):
    line: int  # Of the first row.
    header: list[str]  # Only letters and digits, in lower case; "" for no name.
    images: list[int]  # The columns that hold images.
    others: list[int]  # The others that the first row fills.
    rows: Iterator[tuple[int, list[str]]]  # By line, with the images' whole paths.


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


def cells_of(line: str) -> list[str]:
    """A line of names and numbers, split at whatever separator it has."""
    return _split_at(next((mark for mark in _MARKS if mark in line), " "), line)


def read_table(
    lines: Iterable[Line], name: object, roots: Sequence[Path]
) -> Table | None:
    """Take the columns from the first line that names an image. None if none does.

    Paths may hold spaces and commas, so a line is split in whichever way leaves the
    name of a file under one of `roots`.
    """
    find, above = partial(_find, [prefix_of(root) for root in roots]), ""
    stream = iter(lines)

    def fault(number: int, line: str) -> Error:
        return Error(
            f"{name}, line {number}: {line[:200]!r} names no image that exists, or has "
            f"other columns than the first row. Images are looked for in {roots[0]}; "
            "--root names another folder"
        )

    titles = 0
    for number, line in stream:
        titles += line[0] != "#"
        if titles > _MAX_TITLES or len(line) > _MAX_LINE:  # Some other kind of text.
            return None
        for split in _SPLITTERS:
            cells = split(line)
            images = [column for column, cell in enumerate(cells) if is_image(cell)]
            images = images or [
                c for c, cell in enumerate(cells) if _is_file(find, cell)
            ]
            if images and all(find(cells[column]) for column in images):
                break
        else:
            if any(map(is_image, re.split(r'[\s,;|"]', line))) and line[0] != "#":
                raise fault(number, line)
            above = above if line[0] == "#" and above else line
            continue
        if line[0] != "#" or images[0] == 0:
            break
    else:
        return None

    header = [re.sub(r"[\W_]", "", cell.lower()) for cell in split(above)]
    header = header if len(header) >= len(cells) else [""] * len(cells)
    if not is_image(cells[images[0]]) and any(map(str.isdecimal, header)):
        raise fault(number - 1, above)  # No header, but a row whose file is missing.
    splitters, width = (split, *_SPLITTERS), len(header)

    def rows() -> Iterator[tuple[int, list[str]]]:
        for row, text in chain([(number, line)], stream):
            for split in splitters:
                cells = split(text)
                cells += [""] * (width - len(cells))
                for column in images:
                    cells[column] = find(cells[column])
                    if len(cells) > width or not cells[column]:
                        break
                else:
                    yield row, cells
                    break
            else:
                if text[0] != "#":
                    raise fault(row, text)

    others = [c for c, cell in enumerate(cells) if cell and c not in images]
    return Table(number, header, images, others, rows())


def _find(starts: list[str], cell: str) -> str:
    name = cell.replace("\\", "/")
    if name[:1] == "/" and os.path.isfile(name):
        return name
    for start in starts:
        # Caffe joins the root and the name as text, so "/a.png" is common.
        for form in _spellings(name.lstrip("/")):
            if os.path.isfile(start + form):
                return start + form
    return ""


def _spellings(name: str) -> list[str]:
    """Accents may be composed in the list and decomposed on the disk."""
    if name.isascii():
        return [name]
    return [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]


def _is_file(find: Callable[[str], str], cell: str) -> bool:
    return not cell.lower().endswith(SUFFIXES) and bool(find(cell))


def _split_at(mark: str, line: str) -> list[str]:
    if '"' not in line:
        cells = line.split(None if mark == " " else mark)
    else:
        try:
            cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
        except csv.Error:  # A cell too long for any name.
            return []
    return [cell.strip() for cell in cells]


def _path_first(line: str) -> list[str]:
    """A path with anything in it, and one word after it."""
    gap = max(map(line.rfind, _MARKS))
    return [line[:gap].strip(_MARKS), line[gap + 1 :]] if gap > 0 else []


def _path_last(line: str) -> list[str]:
    return line.split(None, 1) if is_image(line) else []


_SPLITTERS: tuple[Callable[[str], list[str]], ...] = (
    *(partial(_split_at, mark) for mark in _MARKS),
    _path_first,
    _path_last,
)
