"""Re-identification sets as they are shipped.

Market-1501, DukeMTMC-reID and VeRi have a folder for each part, and names that start
with the identity and the camera. MSMT17 has a list for each part.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from centerloss.data.readers.tables import numbered_lines
from centerloss.data.readers.trees import Tree
from centerloss.data.source import (
    DISTRACTOR,
    JUNK,
    NO_CAMERA,
    PUBLISHED,
    UNLABELLED,
    Parts,
    Source,
)
from centerloss.errors import Error

FOLDERS = (
    *("bounding_box_train", "bounding_box_test", "query"),
    *("image_train", "image_test", "image_query"),
)
# Each set's file names, with the identity and the camera. The last is anyone's.
_NAMES = {
    "Market-1501": re.compile(r"(-1|\d+)_c(\d{1,9})s\d"),
    "DukeMTMC-reID": re.compile(r"(\d{4})_c(\d)_f\d{7}"),
    "VeRi": re.compile(r"(\d{4})_c(\d{3})_\d{8}_"),
    "MSMT17": re.compile(r"(\d{4})_\d{3,4}_(\d\d)_\d{4}(?:morning|noon|afternoon)_"),
    "": re.compile(r"(-1|\d+)_c(\d{1,9})(?![\da-z])"),
}
_MSMT_LINE = re.compile(r"(\S*/\d+_\d+_(\d{1,9})_\S+)\s+(\d+)")
_MSMT_FOLDERS = {"train": "train", "val": "train", "query": "test", "gallery": "test"}


class Names(NamedTuple):
    """What file names such as 0810_c4s4_037210_01.jpg say."""

    identities: list[str | int]  # Or a mark: JUNK, DISTRACTOR or UNLABELLED.
    cameras: list[int]
    sets: set[str]

    def apply(self, source: Source, labels: Sequence[str | int] | None) -> Source:
        """Junk and cameras are the names'. So are classes, unless `labels` differ."""
        merged = self.identities
        if labels is not None:
            both = list(zip(labels, self.identities, strict=True))
            # A list's 2 is the folder's 0002, if every name says so.
            if any(
                _number(a) != _number(b) for a, b in set(both) if isinstance(b, str)
            ):
                merged = [b if b in (JUNK, DISTRACTOR) else a for a, b in both]
            else:
                merged = [a if b == UNLABELLED else b for a, b in both]
        cameras = np.where(source.cameras == NO_CAMERA, self.cameras, source.cameras)
        sets = [PUBLISHED + name for name in self.sets if name]
        return source.labelled(merged, cameras).numbered_as(lambda: sets)


def _number(label: str | int) -> str:
    return str(label).lstrip("0")


def read_names(files: Iterable[str]) -> Names | None:
    """None unless most of the `files` are named as in a re-ID set."""
    found = Names([], [], set())
    for file in files:
        identity: str | int = UNLABELLED
        name, camera = file.rpartition("/")[2], NO_CAMERA
        for kind, pattern in _NAMES.items() if "_" in name else ():
            if match := pattern.match(name):
                identity, camera = JUNK if match[1] == "-1" else match[1], int(match[2])
                if kind == "Market-1501" and not int(match[1]):
                    identity = DISTRACTOR
                found.sets.add(kind)
                break
        found.identities.append(identity)
        found.cameras.append(camera)
    return found if 2 * found.cameras.count(NO_CAMERA) < len(found.cameras) else None


def unused_folders(folders: Collection[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Market-1501's boxes drawn by hand, which show its test people again."""
    boxes = [folder for folder in folders if folder[-1:] == ("gt_bbox",)]
    return [box for box in boxes if (*box[:-1], "bounding_box_test") in folders]


def open_msmt17(tree: Tree) -> Parts | None:
    listed = [name for name in tree.names if name.endswith("list_gallery.txt")]
    if len(listed) != 1:
        return None
    top = listed[0].removesuffix("list_gallery.txt")
    rows = {name: row for row, name in enumerate(tree.names)}
    lists = {part: f"{top}list_{part}.txt" for part in _MSMT_FOLDERS}
    if lists["query"] not in rows:
        return None

    def open_part(part: str) -> Source:
        half, where = _MSMT_FOLDERS[part], tree.path / lists[part]
        with tree.open(lists[part]) as file:
            lines = list(numbered_lines(file, where))
        found = {}
        for number, line in lines:
            match = _MSMT_LINE.fullmatch(line)
            names = (
                f"{top}{f}/{match and match[1]}" for f in (half, f"mask_{half}_v2")
            )
            row = next((rows[name] for name in names if name in rows), None)
            if not match or row is None:
                raise Error(
                    f"{where}, line {number}: {line[:200]!r} is not an image in "
                    f"MSMT17's {half} folder and then its identity"
                )
            # Both halves number their people from 0, and none is in both.
            found[row] = f"{half}/{int(match[3])}", int(match[2])
        order = sorted(found)
        labels, cameras = ([found[row][i] for row in order] for i in (0, 1))
        return tree.source(order, labels, cameras, name=where)

    parts = [part for part, name in lists.items() if name in rows]
    return Parts(tree.path, {part: partial(open_part, part) for part in parts})
