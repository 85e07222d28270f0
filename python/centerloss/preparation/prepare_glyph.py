"""Isolating one written character in a scan or a photo.

There are two ways. `_on_plain_paper` takes all that is dark for strokes. Trained runs
depend on its exact pixels, so it must not change. `prepare_clutter` tells strokes from
shadows, the desk, ruled lines and specks, and its result is used where the two differ.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps

if TYPE_CHECKING or __package__:
    from . import prepare_clutter as clutter
else:
    import prepare_clutter as clutter

WORKING_SIDE = 768
_GRID = 32  # Cells along the longer side in the estimate of the paper's brightness.
_HAZE = 24  # In grey levels, at most.
_peak = clutter.peak


def isolate(image: Image.Image, ink: int) -> tuple[clutter.Box, Image.Image]:
    """The character's box, and its strokes on white with `ink` at their darkest."""
    grey = image.convert("L")
    grey.thumbnail((WORKING_SIDE, WORKING_SIDE))
    found = None
    if _is_light_on_dark(grey):
        found, grey = clutter.dark_on_light(np.asarray(grey)), ImageOps.invert(grey)
    box, strokes = found or clutter.choose(np.asarray(grey), _on_plain_paper(grey))
    left, top, right, bottom = (round(end * image.width / grey.width) for end in box)
    levels = (255 - strokes * (255 - ink)).round().astype(np.uint8)
    return (left, top, right, bottom), Image.fromarray(levels)


def _on_plain_paper(grey: Image.Image) -> clutter.Glyph:
    darkness = _darkness(grey)
    peak = _peak(darkness)
    if peak < clutter.LEAST_CONTRAST:
        raise ValueError(clutter.NO_STROKES)
    top, bottom, left, right = _bounds(darkness > clutter.STROKE * peak)
    return clutter.cropped(darkness, (left, top, right, bottom), peak)


def _is_light_on_dark(grey: Image.Image) -> bool:
    """Whether it is mostly dark, and what is light is too thin to be a sheet."""
    pixels = np.asarray(grey, np.float32)
    coarse = grey.resize((_GRID, _GRID), Image.Resampling.NEAREST)
    widest = np.asarray(coarse.filter(ImageFilter.MinFilter(9))).max()
    lightest, darkest = _peak(pixels), -_peak(-pixels)
    return bool(np.median(pixels) < 128 and widest < (lightest + darkest) / 2)


def _darkness(grey: Image.Image) -> NDArray[np.float32]:
    """How far each pixel lies below the paper around it: 0 is paper, 1 is black."""
    cells = pixels = np.asarray(grey)
    cell = math.ceil(max(grey.size) / _GRID)
    for axis, length in enumerate(pixels.shape):
        cells = np.maximum.reduceat(cells, np.arange(0, length, cell), axis)
    # Widening the light wipes out strokes. Widening the dark by a little more brings
    # back shadows and the table beside the sheet, so that their edges are no strokes.
    paper = Image.fromarray(cells).filter(ImageFilter.MaxFilter(9))
    paper = paper.filter(ImageFilter.MinFilter(13))
    paper = paper.resize(grey.size, Image.Resampling.BILINEAR)
    below = np.asarray(paper, np.float32) - pixels
    # Grain, and light that fades toward an edge, leave a faint haze.
    haze = Image.fromarray(below.clip(0, _HAZE).astype(np.uint8))
    haze = haze.resize(cells.shape[::-1], Image.Resampling.NEAREST)
    haze = haze.filter(ImageFilter.MedianFilter(9))
    below -= np.asarray(haze.resize(grey.size, Image.Resampling.BILINEAR))
    darkness: NDArray[np.float32] = below / max(int(cells.max()), 1)
    return darkness


def _bounds(strokes: NDArray[np.bool_]) -> tuple[int, int, int, int]:
    """The box around the strokes, without specks that lie well outside them."""
    points = np.argwhere(strokes)
    low, high = np.quantile(points, [0.02, 0.98], axis=0)
    reach = 0.3 * (high - low).max() + 1
    near = points[((points >= low - reach) & (points <= high + reach)).all(axis=1)]
    (top, left), (bottom, right) = near.min(axis=0), near.max(axis=0) + 1
    return int(top), int(bottom), int(left), int(right)
