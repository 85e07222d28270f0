"""Correcting labels from a CSV file of images and labels, such as suspects.csv."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from centerloss.data.readers.lists import class_name
from centerloss.data.readers.tables import (
    heading,
    numbered_lines,
    splitter,
    whole_number,
)
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.report import log


def relabelled(parts: Mapping[str, Source], path: Path) -> dict[str, Source]:
    """An image with an empty label is left out. Unlisted images stay as they are."""
    wanted = _read(path, {name for part in parts.values() for name in part.classes})
    unused, result, changed = dict(wanted), {}, 0
    for part, source in parts.items():
        names = [source.classes[n] if n >= 0 else n for n in source.labels.tolist()]
        for row, old in enumerate(names):
            if (image := _key(source.origin(row))) in wanted:
                names[row] = wanted[image][1]
                changed += names[row] not in (old, "")
                unused.pop(image, None)
        kept = np.array([name != "" for name in names])
        if not kept.any():
            raise Error(f"{path} leaves no image of {source.name} with a label")
        result[part] = source.labelled(names).select(kept, f"images dropped in {path}")
    for image, (line, _) in unused.items():
        raise Error(f"{path}, line {line}: the source has no image {image}")
    log.info("%s: changed %s labels", path, f"{changed:,}")
    return result


def _read(path: Path, classes: set[str]) -> dict[str, tuple[int, str]]:
    """Each image's line and label."""
    try:
        lines = numbered_lines(path.open("rb"), path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    for _, line in lines:
        header = list(map(heading, (split := splitter(line))(line)))
        if "image" in header and "label" in header:
            break
    else:
        raise Error(f"{path} needs a header row with the columns 'image' and 'label'")
    spellings: dict[int | str, list[str]] = {}
    for name in classes:
        spellings.setdefault(_loosely(name), []).append(name)
    found: dict[str, tuple[int, str]] = {}
    for number, line in lines:
        # `write_csv` puts an apostrophe before what a spreadsheet would run.
        cells = [re.sub(r"^'(?=[-=+@])", "", c) for c in split(line)] + [""] * len(
            header
        )
        image, label = (cells[header.index(key)] for key in ("image", "label"))
        if label and label not in classes:
            known = spellings.get(_loosely(label), [class_name(label)])
            if len(known) > 1:
                raise Error(f"{path}, line {number}: {label!r} could be any of {known}")
            if (label := known[0]) not in classes:
                log.warning("%s, line %d: %r is a new class", path, number, label)
        first, other = found.setdefault(_key(image), (number, label))
        if other != label:
            raise Error(f"{path}: lines {first} and {number} give {image} two labels")
    return found


def _key(image: str) -> str:
    return unicodedata.normalize("NFC", os.path.abspath(image))


def _loosely(name: str) -> int | str:
    """A spreadsheet saves the class 0002 as 2, and a person may type another case."""
    number = whole_number(name)
    return class_name(name).casefold() if number is None else number
