"""The names of an imported net's classes, in the order of its labels."""

import csv
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from centerloss.data.dataset import MARKER, Dataset
from centerloss.errors import Error
from centerloss.files import PathLike

Names = PathLike | Sequence[str]
_NUMBERED = re.compile(r"(\d{1,9})[\t,;: ].*|.*[\t,;:] *(\d{1,9})")


def class_names(given: Names | None, count: int) -> list[str]:
    """`given` is a list, a data set, or a file with a name on each line."""
    if given is None:
        return list(map(str, range(count)))
    if not isinstance(given, str) and isinstance(given, Sequence):
        names = list(map(str, given))
    elif dataset := dataset_of(given):
        names = dataset.classes
    else:
        names = _read(Path(given), count)
    if len(names) != count:
        start = f", starting with {names[0]!r}" if names else ""
        raise Error(
            f"the net has {count:,} classes, and --classes has {len(names):,} names"
            f"{start}; give one for each label, in order, and no title or header"
        )
    for name, times in Counter(names).most_common(1):
        if times > 1:
            raise Error(f"--classes has {name!r} {times} times; names must differ")
    return names


def dataset_of(given: Names | None) -> Dataset | None:
    is_one = isinstance(given, str | os.PathLike) and Path(given, MARKER).is_file()
    return Dataset.open(Path(str(given))) if is_one else None


def _read(path: Path, count: int) -> list[str]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeError:
        raise Error(f"{path} is not UTF-8 text; save it so") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    # In a character set, a space or a comma is a class like any other.
    names = [line.strip(" \t\xa0") or line for line in lines if line]
    if len(names) != count:
        names = [name for name in names if name.strip(" \t\xa0,;")]
    # A spreadsheet pads every row with empty cells, and quotes some names.
    for mark in ",;":
        while len(names) > 1 and all(name.endswith(mark) for name in names):
            names = [name[:-1] for name in names]
    for row, name in enumerate(names):
        if re.fullmatch(r'"([^"]|"")+"', name):
            names[row] = next(csv.reader([name]))[0]
    _check_order(names, path)
    return names


def _check_order(names: list[str], path: Path) -> None:
    """Lines such as "cat,2" bring labels of their own, which the order would defy."""
    found = map(_NUMBERED.fullmatch, names)
    numbers = [int(match[1] or match[2]) for match in found if match]
    labels = [list(range(first, first + len(names))) for first in (0, 1)]
    if sorted(numbers) in labels and numbers not in labels:
        raise Error(
            f"the lines of {path} are numbered, as in {names[0]!r}, but not in that "
            "order; give the names alone, in the order of the labels"
        )
