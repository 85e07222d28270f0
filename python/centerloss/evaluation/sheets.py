"""Sheets of images. They name records, whose pixels are read only to draw them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from centerloss.data.batches import read_pixels
from centerloss.data.images import ImageFormat
from centerloss.data.source import Source


class Shown(NamedTuple):
    source: Source
    row: int | None  # None if the class `name` has no image to show.
    note: str = ""
    right: bool | None = None
    name: str = ""  # By default, that of its class.


class Sheet(NamedTuple):
    title: str
    groups: Sequence[Sequence[Shown]]

    def draw(self, path: Path, format: ImageFormat) -> None:
        from centerloss.plots.sheets import Tile, draw_sheet

        if not self.groups or format.is_vector:
            return
        wanted: dict[Source, list[int]] = {}
        for group in self.groups:
            for shown in group:
                if shown.row is not None:
                    wanted.setdefault(shown.source, []).append(shown.row)
        # In one pass, since an archive is read from its start.
        pixels = {s: iter(read_pixels(s, rows, format)) for s, rows in wanted.items()}

        def tile(source: Source, row: int | None, name: str) -> Tile:
            if row is None:
                return Tile(None, name, "", None)
            bgr, label = next(pixels[source]), source.labels[row]
            rgb = np.broadcast_to(bgr[::-1], (3, *bgr.shape[1:])).transpose(1, 2, 0)
            return Tile(rgb, source.classes[label] if label >= 0 else "", "", None)

        tiles = [
            [
                tile(s.source, s.row, s.name)._replace(note=s.note, right=s.right)
                for s in group
            ]
            for group in self.groups
        ]
        draw_sheet(path, self.title, tiles)
