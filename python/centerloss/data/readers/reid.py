"""Re-identification sets as they are shipped.

Market-1501, DukeMTMC-reID and VeRi have a folder for each part, and names that start
with the identity and the camera. MSMT17 has a list for each part.
"""

import re
from collections.abc import Collection
from functools import partial

from centerloss.data.readers.tables import numbered_lines
from centerloss.data.readers.trees import Tree
from centerloss.data.source import DISTRACTOR, JUNK, Parts, Source
from centerloss.errors import Error

FOLDERS = (
    *("bounding_box_train", "bounding_box_test", "query"),
    *("image_train", "image_test", "image_query"),
)
_NAME = re.compile(r"(-1|\d+)_c(\d{1,9})(s\d)?")
_MSMT_LINE = re.compile(r"(\S*/\d+_\d+_(\d{1,9})_\S+)\s+(\d+)")
_MSMT_FOLDERS = {"train": "train", "val": "train", "query": "test", "gallery": "test"}


def read_name(
    folder: tuple[str, ...], name: str, flat: bool
) -> tuple[str | int, int] | None:
    """The identity and camera in a name such as 0810_c4s4_037210_01.jpg."""
    match = _NAME.match(name)
    if not match or not (flat or folder[-1:] == (match[1],)):
        return None
    identity, camera, is_market = match.groups()
    if identity == "-1":
        return JUNK, int(camera)
    return DISTRACTOR if is_market and not int(identity) else identity, int(camera)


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
