"""Telling a character's strokes from shadows, the desk, ruled lines and specks.

The paper's brightness is a morphological closing of the image. What lies below it is
split into connected components, or marks, and the character is the longest mark with
those near it. `examples/hccr/photos.py` measures a change to any constant here.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

if TYPE_CHECKING or __package__:
    from .prepare_rules import Darkness, erase_rules
else:
    from prepare_rules import Darkness, erase_rules

Box = tuple[int, int, int, int]  # Left, top, right, bottom.
Mask = NDArray[np.bool_]
Levels = NDArray[np.uint8]
Numbers = NDArray[np.int64]
LEAST_CONTRAST = 0.08
STROKE, _GRAIN = 0.35, 0.15  # Shares of the ink's darkness.
NO_STROKES = "it shows no strokes; give a picture of one character"
_SMALLEST_PHOTO = 128  # Anything smaller is a sample that someone has cut out.


class Glyph(NamedTuple):
    box: Box
    strokes: Darkness  # In the box, with 1 for ink.


class _WrongPolarity(ValueError):
    """What was taken for strokes is the ground between lighter strokes."""


def peak(darkness: Darkness) -> float:
    # Not the maximum, which one speck or noisy pixel would set.
    rank = max(darkness.size // 2000, 1)
    return float(np.partition(darkness.ravel(), -rank)[-rank])


def cropped(darkness: Darkness, box: Box, ink: float) -> Glyph:
    floor = _GRAIN * ink
    return Glyph(box, np.clip((_within(darkness, box) - floor) / (ink - floor), 0, 1))


def choose(pixels: Levels, plain: Glyph) -> Glyph:
    """`plain`, which takes all that is dark for strokes, if there is no clutter."""
    if min(pixels.shape) < _SMALLEST_PHOTO:
        return plain
    try:
        found = _find(pixels, plain)
    except _WrongPolarity:
        return _find(255 - pixels, None)
    if (
        np.abs(np.subtract(found.box, plain.box)).max()
        > 2 + max(plain.strokes.shape) / 25
    ):
        return found
    canvases = np.zeros((2, *pixels.shape), np.float32)
    for canvas, glyph in zip(canvases, (found, plain), strict=True):
        _within(canvas, glyph.box)[:] = glyph.strokes
    extra = (canvases[1] > _GRAIN) & (_dilated(canvases[0], 5) < 0.05)
    return found if extra.sum() > plain.strokes.size / 200 else plain


def dark_on_light(pixels: Levels) -> Glyph | None:
    """In a photo so dim that it passes for light writing on a dark ground."""
    drawn = np.bincount(pixels.ravel()).max() > pixels.size / 3  # It has no grain.
    if min(pixels.shape) >= _SMALLEST_PHOTO and not drawn:
        with suppress(ValueError):
            found = _find(pixels, None, faintest=0.25)
            if 6 * _stroke_width(found.strokes > 0.5) < max(found.strokes.shape):
                return found
    return None


def _find(
    pixels: Levels, plain: Glyph | None, faintest: float = LEAST_CONTRAST
) -> Glyph:
    side = max(pixels.shape)
    smooth = np.asarray(Image.fromarray(pixels).filter(ImageFilter.BoxBlur(side / 768)))
    paper = _closed(smooth, side // 4)
    bare = np.quantile(paper[::4, ::4], 0.02) > 0.6 * paper.max()  # No desk or shadow.
    ruled = _darkness(smooth, paper, smooth)
    erased, rules = erase_rules(ruled, paper)
    bare, inked = bare and not rules, erased > STROKE * peak(erased)
    if plain and _is_cut_out(plain, inked, rules):
        return plain
    # A window that only just spans the strokes follows a shadow into its corners.
    width = _stroke_width(inked)
    paper = _closed(smooth, int(np.clip(3.5 * width, side / 24, side / 4)))
    darkness = np.minimum(_darkness(smooth, paper, smooth), erased)
    marked = darkness > max(0.25 * peak(darkness), LEAST_CONTRAST)
    tips = _shadow_tips(marked, smooth, paper, width)
    labels, boxes = _components(marked & ~tips)
    if peak(darkness) < faintest or not len(boxes):
        if plain and bare and max(plain.strokes.shape) < 0.9 * side:
            return plain  # One blot, wider than the window.
        raise ValueError(NO_STROKES)
    kept = _character(labels, boxes, darkness, paper, width, bare)
    if _at_frame(boxes[kept], pixels.shape).any() and not bare:
        raise ValueError("its strokes run into the edge; leave some paper around them")

    own = _dilated(np.append(False, kept)[labels], 5)
    sharp = _darkness(pixels, paper, smooth)
    sharp = np.where(erased < ruled, np.minimum(sharp, erased), sharp)
    sharp[_dilated(tips, 5) & ~own] = 0
    ink = float(np.quantile(sharp[own], 0.97))
    rows, columns = np.nonzero(
        own & (darkness >= STROKE * min(ink, darkness[own].max()))
    )
    box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    if _ground_around(box, smooth) < (1 - ink / 2) * np.quantile(paper[own], 0.25):
        raise _WrongPolarity("it shows no clear strokes on a plain ground")
    if max(np.ptp(rows), np.ptp(columns)) < side / 30:
        raise ValueError("it shows only specks; come closer to the character")
    return cropped(sharp, box, ink)


def _is_cut_out(plain: Glyph, inked: Mask, rules: int) -> bool:
    """Whether it is cropped to its strokes, so that none of them is a desk's edge."""
    if min(np.divide(plain.strokes.shape, inked.shape)) < 0.9:
        return False
    if inked.mean() > 0.08 and _stroke_width(inked) > 0.04 * max(inked.shape):
        return True
    if rules or inked.mean() < 0.05:
        return False
    ends = np.quantile(np.nonzero(inked), [0.02, 0.98], axis=1)
    filled = (ends[1] - ends[0]) / inked.shape
    return bool(filled.min() > 0.6 and filled.max() > 0.75)


def _darkness(pixels: Levels, paper: Levels, smooth: Levels) -> Darkness:
    grain = min(np.median((paper - smooth)[::4, ::4]), 24)
    # The texture of a dark desk counts for less than ink does.
    level = np.maximum(paper, int(paper.max()) // 2 + 1)
    below = paper.astype(np.float32) - pixels - np.float32(grain)
    return np.asarray(below / level, np.float32)


def _shadow_tips(marked: Mask, smooth: Levels, paper: Levels, width: float) -> Mask:
    """Marks with a side that is no edge in the image, where the closing cut them."""
    labels, _ = _components(marked)
    outline, window = _outline(marked), int(max(width / 2, 4)) | 1
    edge = _dilated(smooth, window) - _eroded(smooth, window)
    depth = np.append(0, _means(labels, marked, paper - smooth))
    soft = _means(labels, outline, edge < 0.5 * depth[labels])
    return np.asarray(np.append(False, soft > 0.15)[labels])


def _character(
    labels: Numbers,
    boxes: Numbers,
    darkness: Darkness,
    paper: Levels,
    width: float,
    bare: bool,
) -> Mask:
    """Which marks make up the character. It is refused if another could be one too."""
    marked = labels > 0
    ink, ground = (_means(labels, marked, values) for values in (darkness, paper))
    areas, outlines = (
        np.bincount(labels[mask], minlength=len(boxes) + 1)[1:]
        for mask in (marked, _outline(marked))
    )
    # An outline measures a stroke's length, and makes little of a blot.
    outer = _at_frame(boxes, labels.shape)
    weights = outlines * ink * np.where(outer, 0.3, 1)
    first = np.argmax(weights * ground)
    thickness = areas / outlines.clip(1)
    faint = (ink < 0.6 * ink[first]) | (thickness < 0.45 * thickness[first])
    extents = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    dots = (extents**2 < 2.5 * areas) | (extents < 2 * width)
    pen = np.abs(ink / ink[first] - 1) < 0.2  # As dark as the strokes.
    kept, near = np.zeros(len(boxes), bool), np.arange(len(boxes)) == first
    while (near & ~kept).any():
        kept |= near
        strokes = boxes[kept & ~dots if (kept & ~dots).any() else kept]
        low, high = strokes[:, :2].min(axis=0), strokes[:, 2:].max(axis=0)
        size, share = (high - low).max(), outlines / outlines[kept].sum()
        gaps = np.maximum(boxes[:, :2] - high, low - boxes[:, 2:]).clip(0)
        gaps = np.hypot(*gaps.T) / size
        # A stroke may lie well apart, as in 二 or 八, but a dot only close by.
        reach = np.interp(share, [0.01, 0.04, 0.1, 0.3], [0.1, 0.25, 0.4, 0.8])
        reach = np.where(dots, np.where(pen, 0.13, 0.04), reach)
        if size < 4 * width:  # It is all dots, as a colon is.
            reach = np.where(share > 0.3, 4, reach)
        near = gaps <= np.where(faint, np.where(outer, -1, 0.03), reach)
    # On otherwise spotless paper, a dot of the same ink is the writer's.
    if bare and (kept | (pen & (gaps < 0.3))).all():
        return np.ones_like(kept)
    rivals = ~(kept | faint | dots) & (ground > 0.75 * ground[kept].min())
    if weights[rivals].sum() > 0.4 * (outlines * ink)[kept].sum():
        raise ValueError("it shows more than one character or mark; crop it to one")
    return kept


def _ground_around(box: Box, pixels: Levels) -> float:
    margin = max(pixels.shape) // 10
    grown = box[0], box[1], box[2] + 2 * margin, box[3] + 2 * margin
    around = _within(np.pad(pixels, margin, "edge"), grown)
    return float(
        np.quantile(np.r_[around[[0, -1]].flat, around[:, [0, -1]].flat], 0.75)
    )


def _at_frame(boxes: Numbers, shape: tuple[int, ...]) -> Mask:
    near = (boxes[:, :2] < 2) | (boxes[:, 2:] > np.subtract(shape[::-1], 2))
    return np.asarray(near.any(axis=1))


def _within(image: NDArray[Any], box: Box) -> NDArray[Any]:
    return image[box[1] : box[3], box[0] : box[2]]


# Morphology, which SciPy and OpenCV have, but an exported model does without.


def _closed(levels: Levels, window: int) -> Levels:
    """It keeps the edge of anything wider than `window`, or that leaves the frame."""
    window = max(window, 2) | 1
    closed = _eroded(_dilated(np.pad(levels, window, "edge"), window), window)
    return closed[window:-window, window:-window]


def _dilated(values: NDArray[Any], window: int) -> NDArray[Any]:
    """The maximum over a square, whose side is odd."""
    values = np.pad(values, window // 2, "edge")
    for _ in range(2):
        covered = 1
        while covered < window:
            step = min(covered, window - covered)
            values, covered = np.maximum(values[step:], values[:-step]), covered + step
        values = values.T
    return values


def _eroded(levels: Levels, window: int) -> Levels:
    return ~_dilated(~levels, window)


def _outline(mask: Mask) -> Mask:
    return np.asarray(mask & _dilated(~mask, 3))


def _runs(mask: Mask) -> tuple[Numbers, Numbers, Numbers]:
    """The row, start and end of each horizontal run."""
    rows, columns = np.nonzero(np.diff(mask, prepend=False, append=False))
    return rows[::2], columns[::2], columns[1::2]


def _stroke_width(mask: Mask) -> float:
    lengths = [end - start for _, start, end in map(_runs, (mask, mask.T))]
    return float(np.median(np.hstack([*lengths, 1])))


def _components(mask: Mask) -> tuple[Numbers, Numbers]:
    """Each pixel's connected component, counted from 1, and each one's box."""
    rows, starts, ends = _runs(mask)
    labels = np.zeros(mask.shape, np.int64)
    labels[mask] = np.repeat(np.arange(len(rows)), ends - starts)
    # Union-find over the runs, with all the unions of a round made at once.
    joined = mask[1:] & mask[:-1]
    first, second = labels[1:][joined], labels[:-1][joined]
    roots = np.arange(len(rows))
    while (apart := roots[first] != roots[second]).any():
        first, second = first[apart], second[apart]
        lower, higher = np.sort([roots[first], roots[second]], axis=0)
        roots[higher] = lower
        while (roots[roots] != roots).any():
            roots = roots[roots]
    found, numbers = np.unique(roots, return_inverse=True)
    labels[mask] = numbers[labels[mask]] + 1
    boxes = np.tile([*mask.shape[::-1], 0, 0], (len(found), 1))
    np.minimum.at(boxes[:, :2], numbers, np.c_[starts, rows])
    np.maximum.at(boxes[:, 2:], numbers, np.c_[ends, rows + 1])
    return labels, boxes


def _means(labels: Numbers, mask: Mask, values: NDArray[Any]) -> NDArray[np.float64]:
    """Of each component's `values` in `mask`."""
    count = labels.max() + 1
    sums, sizes = (
        np.bincount(labels[mask], v, count)[1:] for v in (values[mask], None)
    )
    return np.asarray(sums / sizes.clip(1))
