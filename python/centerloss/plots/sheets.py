"""Rows of images with captions."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from centerloss.plots.figure import literal, new_figure

_COLOURS = {None: "0.6", True: "#0072b2", False: "#d55e00"}
_CELL, _CAPTION, _GAP, _TITLE = 1.15, 0.45, 0.35, 0.45  # In inches.
_LETTERS = 17


class Tile(NamedTuple):
    picture: NDArray[np.uint8] | None  # (rows, columns, RGB), if the class has one.
    name: str
    note: str
    right: bool | None  # Colours the frame.


def draw_sheet(path: Path, title: str, groups: Sequence[Sequence[Tile]]) -> None:
    """Each group's tiles side by side, and as many groups in a row as fit."""
    tiles = [tile for group in groups for tile in group]
    rows, columns, _ = next(t.picture.shape for t in tiles if t.picture is not None)
    size = max(map(len, groups))
    across = min(max(10 // size, 1), len(groups))
    scale = 0.92 * min(_CELL / columns, 1.5 * _CELL / rows)
    wide, high = scale * columns, scale * rows
    step = size * _CELL + _GAP, high + _CAPTION
    width = max(across * step[0], 0.085 * len(title))
    height = -(-len(groups) // across) * step[1]
    with new_figure(path, width, height + _TITLE, map(_name, tiles)) as figure:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1))
        for index, group in enumerate(groups):
            for place, tile in enumerate(group):
                left = index % across * step[0] + place * _CELL + (_CELL - wide) / 2
                top = index // across * step[1] + 0.05
                middle, name = left + wide / 2, _name(tile)
                if tile.picture is None:
                    text, at = "the data has\nno image of\nthis class", top + high / 2
                    axes.text(middle, at, text, size=7.5, ha="center", va="center")
                else:
                    extent = left, left + wide, top + high, top
                    axes.imshow(tile.picture, extent=extent)
                frame = Rectangle((left, top), wide, high, fill=False)
                frame.set(ec=_COLOURS[tile.right], lw=1 if tile.right is None else 2.5)
                axes.add_patch(frame)
                points = 11 if len(name) < 4 else 7.5  # Such as a Chinese character.
                axes.text(middle, top + high + 0.19, name, size=points, ha="center")
                axes.text(middle, top + high + 0.33, tile.note, size=7.5, ha="center")
        axes.set(xlim=(-_GAP / 2, width - _GAP / 2), ylim=(height, -_TITLE))
        axes.text(0.05, -0.12, title, size=11)
        axes.set_axis_off()


def _name(tile: Tile) -> str:
    name = " ".join(tile.name.split()) or "no class"
    if len(name) > _LETTERS:
        name = f"{name[:7]}…{name[8 - _LETTERS :]}"
    return literal(name)
