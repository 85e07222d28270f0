"""Choosing a format that suits the images of a source."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.data.images import ImageFormat, Record
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.preparation import prepare
from centerloss.report import progress

DEFAULT_MAX_SIDE = 128
_SAMPLE = 256
_BIT_DEPTHS = (1, 255, 1023, 4095, 16383, 65535)  # The white of each.
_SCALED_BYTES = ((0, 1), (-1, 1), (0, 255))  # How floats hold 8-bit images.


def suggest_format(*sources: Source) -> ImageFormat:
    """The typical size of the first source's images, capped; in colour if any is."""
    if sources[0].format:
        return sources[0].format
    shapes = list(_inspect(sources[0])) or [(1, 1, 1, False)]
    channels, heights, widths, deep = np.array(shapes).T
    size = np.median([heights, widths], axis=1)
    height, width = np.ceil(size * min(1, DEFAULT_MAX_SIDE / size.max()) - 1e-6)
    format = ImageFormat(int(channels.max()), max(int(height), 1), max(int(width), 1))
    return _with_levels(format, sources) if deep.any() else format


def with_levels(format: ImageFormat, sources: Sequence[Source]) -> ImageFormat:
    """Give a format that has met only 8-bit images the scale of these, if deeper."""
    if not format.is_deep and any(deep for *_, deep in _inspect(sources[0])):
        return _with_levels(format, sources)
    return format


def _pictures(source: Source) -> Iterator[prepare.Picture]:
    for image in source.read(np.arange(len(source))):
        if not isinstance(image, prepare.ImageError):
            yield image.values if isinstance(image, Record) else image


def _inspect(source: Source) -> Iterator[tuple[int, int, int, bool]]:
    if source.format:
        return
    sample = source.select(np.arange(0, len(source), len(source) // _SAMPLE + 1))
    for image in _pictures(sample):
        # The conversion itself names unreadable images.
        with suppress(prepare.ImageError):
            yield prepare.inspect(image)


def _with_levels(format: ImageFormat, sources: Sequence[Source]) -> ImageFormat:
    """One black and one white for all the images, from the extremes among them."""
    ranges: dict[bool, tuple[float, float]] = {}  # Of floats, and of whole numbers.
    scales = list(_SCALED_BYTES)
    with progress("measuring", sum(map(len, sources)), "image") as bar:
        for image in (image for source in sources for image in _pictures(source)):
            bar.update()
            with suppress(prepare.ImageError):
                values = prepare.deep_values(image)
                if values is not None and np.isfinite(values).all():
                    floats = values.dtype.kind == "f"
                    ends = (
                        float(values.min()),
                        float(values.max()),
                        *ranges.get(floats, ()),
                    )
                    ranges[floats] = min(ends), max(ends)
                    scales = [scale for scale in scales if _is_bytes(values, *scale)]
    lows, highs = zip(*ranges.values() or [(0, 1)], strict=True)
    if len(highs) > 1 and max(highs) > 4 * min(highs):
        raise Error(
            f"{sources[0].name} has float images that reach {ranges[True][1]:g} and "
            f"others that reach {ranges[False][1]:g}; save them all on one scale"
        )
    low, high = min(lows), max(highs)
    # A known scale also fits later images, and 8-bit files of the same scenes.
    known = [(b, w) for b, w in scales if high > (b + w) / 2]
    if True not in ranges:
        known = [(0, white) for white in _BIT_DEPTHS if high > white / 5]
    fitting = ((b, w) for b, w in known if b - 1e-3 <= low and high <= w + 1e-3)
    black, white = next(fitting, (low, high if high > low else low + 1))
    return replace(format, black=black, white=white)


def _is_bytes(values: NDArray[Any], black: float, white: float) -> bool:
    levels = (values.astype(float) - black) * (255 / (white - black))
    return bool(np.abs(levels - levels.round()).max() < 0.01)
