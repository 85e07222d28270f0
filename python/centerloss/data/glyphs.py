"""Making a scan or photo of one character look like a GNT sample."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps

from centerloss.errors import Error

WORKING_SIDE = 768
_GRID = 32  # Cells along the longer side in the estimate of the paper's brightness.
_HAZE = 24  # In grey levels, at most.
_LEAST_CONTRAST = 0.08


def isolate(image: Image.Image, ink: int) -> Image.Image:
    """Return the character cropped to its strokes, on white, `ink` at its darkest."""
    grey = image.convert("L")
    grey.thumbnail((WORKING_SIDE, WORKING_SIDE))
    darkness = _darkness(ImageOps.invert(grey) if _is_light_on_dark(grey) else grey)
    peak = _peak(darkness)
    if peak < _LEAST_CONTRAST:
        raise Error("it shows no strokes; give one character on plain paper")
    top, bottom, left, right = _bounds(darkness > 0.35 * peak)
    floor = 0.15 * peak  # The paper's grain.
    strokes = np.clip((darkness[top:bottom, left:right] - floor) / (peak - floor), 0, 1)
    return Image.fromarray((255 - strokes * (255 - ink)).round().astype(np.uint8))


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


def _peak(darkness: NDArray[np.float32]) -> float:
    # Not the maximum, which one speck or noisy pixel would set.
    rank = max(darkness.size // 2000, 1)
    return float(np.partition(darkness.ravel(), -rank)[-rank])


def _bounds(strokes: NDArray[np.bool_]) -> tuple[int, int, int, int]:
    """The box around the strokes, without specks that lie well outside them."""
    points = np.argwhere(strokes)
    low, high = np.quantile(points, [0.02, 0.98], axis=0)
    reach = 0.3 * (high - low).max() + 1
    near = points[((points >= low - reach) & (points <= high + reach)).all(axis=1)]
    (top, left), (bottom, right) = near.min(axis=0), near.max(axis=0) + 1
    return int(top), int(bottom), int(left), int(right)
