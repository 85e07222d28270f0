"""One image, from a file or a record, as the bytes that a net is fed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from centerloss.data import glyphs
from centerloss.errors import Error

# Caffe's layout: channels, rows, columns, with colours in the order B, G, R.
Pixels = NDArray[np.uint8]
# A file, a file's bytes, a decoded picture, or a record that only needs resizing.
AnyImage = Path | bytes | Image.Image | Pixels

FITS = ("stretch", "crop", "glyph")
MAX_SIDE = 4096
# HEIC is listed so that such photos are reported as unreadable, not passed over.
SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg"),
    *(".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
_ORIENTATION = ExifTags.Base.Orientation
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")


@dataclass(frozen=True)
class ImageFormat:
    """The shape that every image of a data set is brought to, and how."""

    channels: int
    height: int
    width: int
    fit: str = "stretch"
    # For "glyph": how dark the training set's strokes are.
    ink: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        if not (0 < self.height <= MAX_SIDE and 0 < self.width <= MAX_SIDE):
            raise Error(
                f"the size is {self.width}x{self.height}; each side must be from 1 "
                f"to {MAX_SIDE}"
            )
        if self.fit not in FITS:
            raise Error(f"fit is {self.fit!r}; it must be one of {', '.join(FITS)}")

    def __str__(self) -> str:
        colours = "grey" if self.channels == 1 else "colour"
        return f"{self.width}x{self.height} {colours}, {self.fit}"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def load(self, image: AnyImage) -> Pixels:
        """Decode `image`, turn it upright and fit it to this format."""
        if isinstance(image, np.ndarray):
            if image.shape == self.shape:
                return image
            planes = image[0] if len(image) == 1 else image[::-1].transpose(1, 2, 0)
            return self._fit(Image.fromarray(planes))
        with _opened(image) as picture:
            # JPEG decodes several times faster at a fraction of its size.
            side = 2 * max(self.height, self.width)
            side = glyphs.WORKING_SIDE if self.fit == "glyph" else side
            if picture is not image:  # The caller's own picture must not change.
                picture.draft(None, (side, side))
            turned = picture.getexif().get(_ORIENTATION, 1) != 1
            plain = _flatten(ImageOps.exif_transpose(picture) if turned else picture)
            if self.fit == "glyph":
                plain = glyphs.isolate(plain, self.ink)
            return self._fit(plain)

    def _fit(self, picture: Image.Image) -> Pixels:
        mode, size = "L" if self.channels == 1 else "RGB", (self.width, self.height)
        if picture.mode != mode:
            picture = picture.convert(mode)
        if self.fit == "crop":
            picture = ImageOps.fit(picture, size, Image.Resampling.BILINEAR)
        elif picture.size != size:
            picture = picture.resize(size, Image.Resampling.BILINEAR)
        pixels = np.asarray(picture)
        return pixels[None] if self.channels == 1 else pixels.transpose(2, 0, 1)[::-1]


def natural_shape(image: AnyImage) -> tuple[int, int, int]:
    """The channels, height and width of `image` as it is, once upright."""
    if isinstance(image, np.ndarray):
        return image.shape[0], image.shape[1], image.shape[2]
    with _opened(image) as picture:
        width, height = picture.size
        if picture.getexif().get(_ORIENTATION) in (5, 6, 7, 8):  # A quarter turn.
            width, height = height, width
        return 1 if picture.mode in _GREY_MODES else 3, height, width


@contextmanager
def _opened(image: Path | bytes | Image.Image) -> Iterator[Image.Image]:
    name = image if isinstance(image, Path) else "an image"
    try:
        if isinstance(image, Image.Image):
            yield image
        else:
            file = io.BytesIO(image) if isinstance(image, bytes) else image
            with Image.open(file) as picture:
                yield picture
    except UnidentifiedImageError:
        raise Error(f"cannot read {name}: it is not in a known image format") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        reason = getattr(error, "strerror", None) or error
        raise Error(f"cannot read {name}: {reason}") from error


def _flatten(picture: Image.Image) -> Image.Image:
    """Bring deep images to 8 bits, which Pillow would clip, and alpha onto white."""
    if picture.mode.startswith("I") or picture.mode == "F":
        values = np.asarray(picture, np.float32)
        if picture.mode != "F":
            values = values / np.float32(257)
        elif values.max() <= 1:
            values = values * np.float32(255)
        return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(white, picture.convert("RGBA"))
    return picture
