"""Pairs of images that show one class or two, in folds, as LFW has them."""

import math
import os
import pickle
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.data.images import is_image
from centerloss.data.readers import trees
from centerloss.data.readers.tables import (
    Line,
    Listing,
    numbered_lines,
    read_listing,
    splitter,
    whole_number,
)
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.files import PathLike

_FOLDS = 10
_FLAGS = {
    **dict.fromkeys(("true", "yes", "same", "match", "genuine", "positive"), 1),
    **dict.fromkeys(
        ("false", "no", "different", "mismatch", "impostor", "negative"), 0
    ),
}
_FLAG_NAMES = "label|(is)?(same|match|genuine)(person|class|identity)?|target|flag|y"
_Pair = tuple[str, str, bool]


@dataclass(frozen=True)
class Pairs:
    source: Source
    rows: NDArray[np.int64]  # (pairs, 2), in `source`.
    same: NDArray[np.bool_]
    folds: NDArray[np.int64]


def is_packed_pairs(path: PathLike) -> bool:
    """Whether it is insightface's .bin, which holds the images too."""
    return Path(path).suffix.lower() == ".bin" and not Path(path).is_dir()


def read_pairs(path: PathLike, root: PathLike | None = None) -> Pairs:
    """Read any layout of pairs. Names start in `root`, or in the file's folder."""
    path = Path(path)
    roots = [Path(root), path.parent] if root is not None else [path.parent]
    try:
        if is_packed_pairs(path):
            return _read_packed(path)
        lines = list(numbered_lines(path.open("rb"), path))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    folds: Any
    if listing := read_listing(lines, path, roots):
        pairs, folds = _of_listing(listing)
    else:
        pairs, folds = _of_names(path, lines, roots[0])
    places: dict[str, int] = {}
    rows = np.array([[places.setdefault(f, len(places)) for f in p[:2]] for p in pairs])
    same = np.array([pair[2] for pair in pairs], bool)
    folds = _folds(path, same, folds)
    source = Source.of_images(list(places), str(path))
    return Pairs(_with_people(source, roots[0], rows, same), rows, same, folds)


def _folds(path: Path, same: NDArray[np.bool_], given: Any = None) -> NDArray[np.int64]:
    """Those given; or ten contiguous ones, if each has both kinds; or round robin."""
    if same.all() or not same.any():
        raise Error(f"{path} needs both same-class and different-class pairs")
    if given is not None and len(set(given)) > 1:
        return np.unique(given, return_inverse=True)[1]
    blocks = np.array_split(same, _FOLDS)
    if all(block.any() and not block.all() for block in blocks):
        return np.repeat(np.arange(_FOLDS), list(map(len, blocks)))
    return np.arange(len(same)) % _FOLDS


def _with_people(source: Source, root: Path, rows: Any, same: Any) -> Source:
    """Labelled by the files' folders or names, if those bear out the pairs' marks.

    Published lists have a few wrong marks. With no classes, the people are unknown.
    """
    files = [os.path.relpath(source.origin(row), root) for row in range(len(source))]
    for person in (
        lambda file: Path(file).parent.name,
        os.path.dirname,
        lambda file: Path(file).name.rpartition("_")[0],
    ):
        named = source.labelled(unicodedata.normalize("NFC", person(f)) for f in files)
        right = np.equal(*named.labels[rows.T]) == same
        agrees = all(right[kind].mean() >= 0.9 for kind in (same, ~same))
        if agrees and "" not in named.classes:
            return named
    return source


def _of_listing(listing: Listing) -> tuple[list[_Pair], list[str] | None]:
    """Rows of two images and a flag, or two rows of an image and a flag each."""
    others, columns = listing.others, listing.columns
    fold = next((c for c, name in others.items() if name in ("fold", "folds")), None)
    flags = [c for c, name in others.items() if re.fullmatch(_FLAG_NAMES, name)]
    flags = flags or [column for column in others if column != fold]
    if len(flags) != 1 or len(listing.images) > 2:
        raise listing.fault(
            0,
            "a pair is two images and 1 or 0; if there are more columns, call that one "
            "'same' in a header row",
        )
    step = 3 - len(listing.images)  # Rows of a pair.
    values = []
    for row, cell in enumerate(columns[flags[0]]):
        value = _FLAGS.get(cell.lower(), whole_number(cell))
        # CALFW, with two lines a pair, marks a match with its fold's number.
        if value is None or not -1 <= value <= (_FOLDS if step == 2 else 1):
            problem = f"{cell!r} is neither 1 for the same class nor 0 or -1"
            raise listing.fault(row, problem)
        values.append(value)
    if {0, -1} <= set(values):
        raise listing.fault(
            values.index(-1),
            "both 0 and -1 are used; mark the same class with 1, and different classes "
            "with one of the two",
        )
    for row in range(0, len(values), 2) if step == 2 else ():
        if values[row + 1 : row + 2] != [values[row]]:
            problem = "the next line must have this pair's other image, and its mark"
            raise listing.fault(row, problem)
    first, second = (columns[listing.images[end]] for end in (0, -1))
    same = (value > 0 for value in values[::step])
    pairs = list(zip(first[::step], second[step - 1 :: step], same, strict=True))
    if fold is not None and "" in columns[fold]:
        raise listing.fault(columns[fold].index(""), "the pair has no fold")
    return pairs, None if fold is None else columns[fold][::step]


def _of_names(
    path: Path, lines: Sequence[Line], root: Path
) -> tuple[list[_Pair], NDArray[np.int64]]:
    """LFW's own: "name i j" and "name i other j", under a "folds pairs" header.

    Image i of a class is the file in `root/name` whose name ends in that number, or
    in a flat folder the file `name_i`.
    """

    files: dict[tuple[str, int], list[str]] = {}
    for file in trees.of_folder(root).names if root.is_dir() else ():
        match = re.fullmatch(r"(?:([^/]+)/.*?|(.+?)[-_ .])(\d+)\.\w+", file)
        if match and is_image(file) and "/." not in f"/{file}":
            key = unicodedata.normalize("NFC", match[1] or match[2]), int(match[3])
            files.setdefault(key, []).append(str(root / file))
    people = {name for name, _ in files}

    def image(name: str, index: int, line: int) -> str:
        matches = files.get((unicodedata.normalize("NFC", name), index), [])
        if len(matches) != 1:
            raise Error(
                f"{path}, line {line}: {root} has {len(matches)} images of {name} "
                f"whose name ends in the number {index}; it must have one"
            )
        return matches[0]

    header: list[Any] = []
    pairs: list[_Pair] = []
    for number, line in lines:
        cells = [cell for cell in splitter(line)(line) if cell]
        numbers = list(map(whole_number, cells))
        if len(cells) == 3:
            cells.insert(2, cells[0])
            numbers.insert(2, None)
        if line[0] == "#":
            continue
        if len(cells) == 4 and numbers[1] is not None and numbers[3] is not None:
            first, second = (
                image(cells[0], numbers[1], number),
                image(cells[2], numbers[3], number),
            )
            pairs.append((first, second, cells[0] == cells[2]))
        elif pairs or (len(cells) > 2 and cells[0] in people):
            raise Error(
                f"{path}, line {number}: {line[:200]!r} is neither 'name 1 2' nor "
                "'name 1 other 2'"
            )
        elif len(cells) <= 2 and None not in numbers:  # Anything else is a title.
            header = numbers
    if header and len(pairs) != (promised := 2 * math.prod(header)):
        raise Error(
            f"{path} has {len(pairs)} pairs, but its header promises {promised}"
        )
    order = np.arange(len(pairs))
    folded = len(header) == 2 and header[0] > 1
    return pairs, order // (2 * header[1]) if folded else order % _FOLDS


class _Opaque:
    """Stands in for NumPy's classes in a pickle, and keeps only an array's bytes."""

    def __init__(self, *arguments: Any) -> None:
        self.__setstate__(arguments)

    def __setstate__(self, state: Sequence[Any]) -> None:
        found = [item for item in state if isinstance(item, bytes | bytearray)]
        self.content = bytes(found[-1]) if found else b""


class _DataOnly(pickle.Unpickler):
    """Runs no code that a pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # Python 3's bytes in protocol 2.
            return lambda text, _: text.encode("latin-1")
        if module.partition(".")[0] == "numpy":
            return _Opaque
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _read_packed(path: Path) -> Pairs:
    """A pickle of (encoded images, flags). Pair i is images 2i and 2i + 1."""

    def content(item: Any) -> Any:
        return item.content if isinstance(item, _Opaque) else item

    with path.open("rb") as file:
        try:
            images, flags = _DataOnly(file, encoding="bytes").load()
            images = [bytes(memoryview(content(image))) for image in images]
            if isinstance(flags, _Opaque):
                flags = np.frombuffer(
                    flags.content, f"i{2 * len(flags.content) // len(images)}"
                )
            same = np.array([_is_set(content(flag)) for flag in flags], bool)
            if len(images) != 2 * len(same):
                raise ValueError(f"it has {len(images)} images for {len(same)} pairs")
        except Exception as error:  # A damaged pickle can raise anything.
            raise Error(f"{path} is not a .bin file of pairs: {error}") from error
    folds = _folds(path, same)
    source = Source.of_images(images, str(path))
    return Pairs(source, np.arange(len(images)).reshape(-1, 2), same, folds)


def _is_set(flag: Any) -> bool:
    if isinstance(flag, bytes):
        flag = int.from_bytes(flag, "little", signed=True)
    return bool(flag > 0)
