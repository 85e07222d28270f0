"""Finding and erasing the lines of ruled or squared paper."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Darkness = NDArray[np.float32]  # 0 is paper, and 1 is black.
_STEP = 4  # Columns that are averaged into one, against the grain.
_FAINTEST = 0.04
_SLOPES = np.linspace(-1, 1, 257)
_BIN = 3  # Pixels of offset in a cell of the Hough transform.
_MOST_TRIES = 200


def erase_rules(darkness: Darkness, paper: NDArray[Any]) -> tuple[Darkness, int]:
    """Without the thin straight lines that cross the `paper`; and their number."""
    erased, count = darkness.copy(), 0
    reach = max(darkness.shape) // 110 + 2  # Pixels from a line's middle to the paper.
    for axes in ((0, 1), (1, 0)):
        for line in _lines(darkness.transpose(axes), paper.transpose(axes), reach):
            _erase(erased.transpose(axes), line, reach)
            count += 1
    return erased, count


def _lines(
    darkness: Darkness, paper: NDArray[Any], reach: int
) -> Iterator[NDArray[Any]]:
    """For each line within 45 degrees of horizontal, its row in each column."""
    height, width = darkness.shape
    count = width // _STEP
    narrow = darkness[:, : count * _STEP].reshape(height, count, _STEP).mean(axis=2)
    padded = np.pad(narrow, ((reach, reach), (0, 0)), "edge")

    def beside(rows: int) -> Any:
        return np.maximum(*(padded[reach + s :][:height] for s in (rows, -rows)))

    y, x = np.nonzero(
        (narrow >= beside(1)) & (narrow - 1.5 * beside(reach) > _FAINTEST)
    )
    middles = np.arange(count) * _STEP + (_STEP - 1 - width) / 2
    # A Hough transform of those ridge points, which lose their votes once explained.
    bins = (height + width) // _BIN + 2
    cells = (y[:, None] - middles[x, None] * _SLOPES + width / 2) // _BIN
    cells = cells.astype(np.int32) + np.arange(len(_SLOPES), dtype=np.int32) * bins
    votes = np.bincount(cells.ravel(), minlength=len(_SLOPES) * bins)
    free = np.ones(len(x), bool)
    for _ in range(_MOST_TRIES):
        if votes[best := int(votes.argmax())] < count / 8:
            return
        voters = near = free & (cells[:, best // bins] == best)
        curve = np.array([0, _SLOPES[best // bins], best % bins * _BIN - width / 2])
        # Paper bends, so the line grows from its voters into a parabola.
        for degree, distance in ((1, 4), (2, 4), (2, 3), (2, 1.5)):
            if len(set(x[near])) > 8:
                curve = np.polyfit(middles[x[near]], y[near], degree)
                near = free & (np.abs(np.polyval(curve, middles[x]) - y) < distance)
        rows = np.polyval(curve, middles).round().astype(int)
        inside = np.flatnonzero((rows >= reach) & (rows < height - reach))
        dark = narrow[rows[inside], inside] > _FAINTEST
        thin = np.isin(inside, x[near])
        # A line ends only at the frame or the desk. What ends on the paper is a stroke.
        ground = paper[rows[inside], inside * _STEP]
        level = np.median(ground[thin]) if thin.sum() > count / 7 else np.nan
        on_paper = np.abs(ground - level) < 0.15 * level
        straight = abs(curve[0]) * width < 0.08
        if (
            straight
            and on_paper.any()
            and dark[on_paper].mean() > 0.88
            and thin[on_paper].mean() > 0.4
        ):
            yield np.polyval(curve, np.arange(width) - width / 2)
        spent = voters | near
        np.subtract.at(votes, cells[spent].ravel(), 1)
        free &= ~spent


def _erase(darkness: Darkness, line: NDArray[Any], reach: int) -> None:
    """Keeps what is darker than the line, and strokes that go on at both its sides."""
    columns = np.flatnonzero((line > -1) & (line < len(darkness)))
    rows = line[columns].round().astype(int) + np.arange(-reach, reach + 1)[:, None]
    rows = rows.clip(0, len(darkness) - 1)
    band = darkness[rows, columns]
    profile = np.quantile(band, 0.6, axis=1)
    strength = profile.max()
    wide = np.flatnonzero(profile > profile.min() + (strength - profile.min()) / 4)
    first, last = (
        max(wide.min(initial=reach) - 2, 0),
        min(wide.max(initial=reach) + 2, 2 * reach),
    )
    crossing = np.minimum(band[first], band[last])
    inner = band[first + 1 : last]
    darker = (inner - 1.2 * strength - _FAINTEST) / max(1 - 1.2 * strength, 0.1)
    darkness[rows[first + 1 : last], columns] = np.minimum(
        inner, np.maximum(crossing, darker)
    )
