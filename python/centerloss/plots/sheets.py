"""Rows of images with captions."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.patches import Rectangle

from centerloss.data.batches import read_pixels
from centerloss.data.images import ImageFormat
from centerloss.data.source import Source
from centerloss.plots.figure import literal, new_figure

_COLOURS = {None: "0.6", True: "#0072b2", False: "#d55e00"}
_CELL, _CAPTION, _GAP, _TITLE = 1.15, 0.45, 0.35, 0.45  # In inches.
_LETTERS = 17


class Tile(NamedTuple):
    source: Source
    row: int | None  # None leaves the frame empty.
    note: str = ""
    right: bool | None = None
    name: str = ""  # By default, that of its class.


class Sheet(NamedTuple):
    title: str
    groups: Sequence[Sequence[Tile]]


def draw_sheet(path: Path, sheet: Sheet, format: ImageFormat) -> None:
    """Each group's tiles side by side, and as many groups in a row as fit."""
    if not sheet.groups or format.is_vector:
        return
    size = max(map(len, sheet.groups))
    across = min(max(10 // size, 1), len(sheet.groups))
    scale = 0.92 * min(_CELL / format.width, 1.5 * _CELL / format.height)
    wide, high = scale * format.width, scale * format.height
    step = size * _CELL + _GAP, high + _CAPTION
    width = max(across * step[0], 0.085 * len(sheet.title))
    height = -(-len(sheet.groups) // across) * step[1]
    tiles = [tile for group in sheet.groups for tile in group]
    wanted: dict[Source, list[int]] = {}
    for tile in tiles:
        if tile.row is not None:
            wanted.setdefault(tile.source, []).append(tile.row)
    # In one pass, since an archive is read from its start.
    pictures = {s: iter(read_pixels(s, rows, format)) for s, rows in wanted.items()}
    with new_figure(path, width, height + _TITLE, map(_name, tiles)) as figure:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1))
        for index, group in enumerate(sheet.groups):
            for place, tile in enumerate(group):
                left = index % across * step[0] + place * _CELL + (_CELL - wide) / 2
                top = index // across * step[1] + 0.05
                if tile.row is not None:
                    bgr = next(pictures[tile.source])
                    rgb = np.broadcast_to(bgr[::-1], (3, *bgr.shape[1:]))
                    extent = left, left + wide, top + high, top
                    axes.imshow(rgb.transpose(1, 2, 0), extent=extent)
                frame = Rectangle((left, top), wide, high, fill=False)
                frame.set(ec=_COLOURS[tile.right], lw=1 if tile.right is None else 2.5)
                axes.add_patch(frame)
                middle, name = left + wide / 2, _name(tile)
                points = 11 if len(name) < 4 else 7.5  # Such as a Chinese character.
                axes.text(middle, top + high + 0.19, name, size=points, ha="center")
                axes.text(middle, top + high + 0.33, tile.note, size=7.5, ha="center")
        axes.set(xlim=(-_GAP / 2, width - _GAP / 2), ylim=(height, -_TITLE))
        axes.text(0.05, -0.12, sheet.title, size=11)
        axes.set_axis_off()


def _name(tile: Tile) -> str:
    name = tile.name
    if not name and (label := tile.source.labels[tile.row]) >= 0:
        name = tile.source.classes[label]
    name = " ".join(name.split()) or "no class"
    if len(name) > _LETTERS:
        name = f"{name[:7]}…{name[8 - _LETTERS :]}"
    return literal(name)
