"""A figure that is written whole, with fonts for its class names."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from centerloss.files import whole_file
from centerloss.report import log

_BASE_FONT = "DejaVu Sans"


def fonts_for(texts: Iterable[str]) -> list[str]:
    """Font families that between them have the characters of `texts`."""

    def has(file: str) -> set[str]:
        font = font_manager.get_font(file)
        return {letter for letter in missing if font.get_char_index(ord(letter))}

    families = [_BASE_FONT]
    missing = {letter for text in texts for letter in text if letter.isprintable()}
    missing -= has(font_manager.findfont(_BASE_FONT))
    # The files are listed anew: matplotlib's cache misses fonts installed after it.
    for file in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(RuntimeError, OSError):  # A font that FreeType cannot draw.
            if found := has(file):
                font_manager.fontManager.addfont(file)
                families.append(font_manager.get_font(file).family_name)
                missing -= found
        if not missing:
            break
    if missing:
        log.warning(
            "no installed font has %s, so pictures show boxes; for Chinese, install "
            "one such as Debian's fonts-wqy-microhei",
            "".join(sorted(missing)[:10]),
        )
    return families


@contextmanager
def new_figure(
    path: Path,
    width: float,
    height: float,
    texts: Iterable[str] = (),
    also: Iterable[str] = (),
) -> Iterator[Figure]:
    """`also` lists more suffixes to save it under, such as ".pdf"."""
    # Publishers refuse matplotlib's default Type 3 fonts.
    style: Any = {"font.family": fonts_for(texts), "pdf.fonttype": 42}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # `fonts_for` has said so once.
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        for suffix in (path.suffix, *also):
            with whole_file(path.with_suffix(suffix)) as stage:
                figure.savefig(stage)


def literal(text: str) -> str:
    """A class name as text that matplotlib draws as it is, and not as a formula."""
    return text.encode(errors="replace").decode().replace("$", r"\$")
