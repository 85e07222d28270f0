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


def erase_rules(darkness: Darkness, least_share: float) -> tuple[Darkness, int]:
    """Without the thin straight lines that cross `least_share` of it; and how many."""
    erased, count = darkness.copy(), 0
    reach = max(darkness.shape) // 110 + 2  # Pixels from a line's middle to the paper.
    for before, after in ((darkness, erased), (darkness.T, erased.T)):
        for line in _lines(before, reach, least_share):
            _erase(after, line, reach)
            count += 1
    return erased, count


def _lines(
    darkness: Darkness, reach: int, least_share: float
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
        if votes[best := int(votes.argmax())] < count / 6:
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
        bend = abs(curve[0]) * width / 4
        thin = len(set(x[near])) / max(len(inside), count / 4)
        if (
            bend < 0.02
            and thin > least_share * 0.7
            and dark.sum() > least_share * len(inside)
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
