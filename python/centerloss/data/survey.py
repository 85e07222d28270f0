"""Choosing a format that suits the images of a source."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from centerloss.data import prepare
from centerloss.data.images import ImageFormat, Record
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.report import progress

DEFAULT_MAX_SIDE = 128
_SAMPLE = 256
_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)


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
    if not format.white and any(deep for *_, deep in _inspect(sources[0])):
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
    low = 0.0
    highs: dict[bool, float] = {}  # Of floats, and of whole numbers.
    with progress("measuring", sum(map(len, sources)), "image") as bar:
        for image in (image for source in sources for image in _pictures(source)):
            bar.update()
            with suppress(prepare.ImageError):
                values = prepare.deep_values(image)
                if values is not None and np.isfinite(values).all():
                    kind = values.dtype.kind == "f"
                    low = min(low, float(values.min()))
                    highs[kind] = max(highs.get(kind, 0.0), float(values.max()))
    if len({_white(high) for high in highs.values()}) > 1:
        raise Error(
            f"{sources[0].name} has float images that reach {highs[True]:g} and others "
            f"that reach {highs[False]:g}; save them all on one scale"
        )
    white = _white(max([-low, *highs.values()]))
    signed = low < -prepare.OVERSHOOT * white
    return replace(format, black=-white if signed else 0, white=white)


def _white(highest: float) -> float:
    """The usual white that fits, or else the next power of two."""
    for white in _USUAL_WHITES:
        if white / 17 < highest <= white * (1 + prepare.OVERSHOOT):
            return white
    return float(2 ** math.ceil(math.log2(highest or 1)))
