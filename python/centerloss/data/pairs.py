"""An LFW-style `pairs.txt`: folds of same-class and different-class image pairs."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from centerloss.data.folders import image_files, text_lines
from centerloss.errors import Error


@dataclass(frozen=True)
class Pairs:
    files: list[Path]  # Each image once.
    rows: NDArray[np.int64]  # (pairs, 2), indices into `files`.
    same: NDArray[np.bool_]
    folds: NDArray[np.int64]


def read_pairs(path: Path, root: Path) -> Pairs:
    """Read lines of "name i j" and "name i other j" under a "folds pairs" header.

    Image i of a class is the file in `root/name` whose name ends in that number.
    A file whose header gives no folds is dealt into ten.
    """

    @cache
    def numbered(name: str) -> dict[int, list[Path]]:
        found: dict[int, list[Path]] = {}
        if (root / name).is_dir():
            for file in image_files(root / name):
                if digits := re.search(r"\d+$", file.stem):
                    found.setdefault(int(digits[0]), []).append(file)
        return found

    def row_of(name: str, index: str, line: int) -> int:
        matches = numbered(name).get(int(index), [])
        if len(matches) != 1:
            raise Error(
                f"{path}, line {line}: {root / name} has {len(matches)} images whose "
                f"name ends in the number {index}; it must have one"
            )
        return files.setdefault(matches[0], len(files))

    files: dict[Path, int] = {}
    header: list[int] = []
    rows: list[list[int]] = []
    same = []
    for number, line in text_lines(path):
        cells = re.split(
            r"\s*[\t,;|]\s*" if re.search(r"[\t,;|]", line) else " +", line
        )
        cells = [cell.strip('"') for cell in cells]
        if len(cells) <= 2 and not rows:  # The header, or a title above it.
            header = (
                [int(c) for c in cells] if all(map(str.isdecimal, cells)) else header
            )
            continue
        if len(cells) == 3:
            cells.insert(2, cells[0])
        if len(cells) != 4 or not (cells[1].isdecimal() and cells[3].isdecimal()):
            raise Error(
                f"{path}, line {number}: {line[:200]!r} is neither 'name 1 2' nor "
                "'name 1 other 2'"
            )
        rows.append([row_of(cells[i], cells[i + 1], number) for i in (0, 2)])
        same.append(cells[0] == cells[2])

    if header and len(rows) != 2 * np.prod(header):
        raise Error(
            f"{path} has {len(rows)} pairs, but its header promises "
            f"{2 * np.prod(header)}"
        )
    if len(set(same)) < 2:
        raise Error(f"{path} needs both same-class and different-class pairs")
    order = np.arange(len(rows))
    folded = len(header) == 2 and header[0] > 1
    folds = order // (2 * header[1]) if folded else order % 10
    return Pairs(list(files), np.array(rows), np.array(same), folds)
