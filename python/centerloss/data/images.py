"""The form that a data set's records have, and bringing one image to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from centerloss.errors import Error
from centerloss.preparation import prepare

# Caffe's layout: channels, rows, columns, with colours in the order B, G, R.
Pixels = NDArray[Any]

FITS = ("stretch", "crop", "glyph", "face")
VECTOR = "vector"
MAX_SIDE = 4096
# HEIC is listed so that such photos are reported as unreadable, not passed over.
SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg"),
    *(".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)


class Record(NamedTuple):
    """Pixels that need at most resizing: (rows, columns[, RGB]), or a vector."""

    values: NDArray[Any]
    format: "ImageFormat | None" = None  # What `convert` brought it to, if it did.


# An error stands in for an image that its archive could not give.
AnyImage = prepare.Picture | Record | prepare.ImageError


@dataclass(frozen=True)
class ImageFormat:
    """The shape that every image of a data set is brought to, and how.

    Plain vectors of D values have the format (D, 1, 1, "vector").
    """

    channels: int
    height: int
    width: int
    fit: str = "stretch"
    # For "glyph": how dark the training set's strokes are.
    ink: int = field(default=0, compare=False)
    # What stands for black and white in images of more than 8 bits; 0 and 0 if none.
    black: float = field(default=0, compare=False)
    white: float = field(default=0, compare=False)
    # If set, `fit` brings an image to this size, and its middle is then cut out.
    resize_height: int = 0
    resize_width: int = 0
    resample: str = "bilinear"  # Or Pillow's "bicubic", or "opencv" for cv::resize.
    detector: str = field(default="", repr=False)  # For "face": an ONNX file in Base64.

    def __post_init__(self) -> None:
        if not (0 < self.height <= MAX_SIDE and 0 < self.width <= MAX_SIDE):
            raise Error(
                f"the size is {self.width}x{self.height}; each side must be from 1 "
                f"to {MAX_SIDE}"
            )
        if self.fit not in (*FITS, VECTOR):
            raise Error(f"fit is {self.fit!r}; it must be one of {', '.join(FITS)}")
        if (self.fit == "face") != bool(self.detector):
            raise Error("the fit 'face' and a detector go together")
        if (self.resize_height or self.resize_width) and not (
            self.height <= self.resize_height <= MAX_SIDE
            and self.width <= self.resize_width <= MAX_SIDE
        ):
            raise Error(
                f"{self.width}x{self.height} cannot be cut from an image resized to "
                f"{self.resize_width}x{self.resize_height} (at most {MAX_SIDE})"
            )

    def __str__(self) -> str:
        if self.is_vector:
            return f"vectors of {self.channels:,} values"
        colours = "grey" if self.channels == 1 else "colour"
        text = f"{self.width}x{self.height} {colours}, {self.fit}"
        text += f", {self.resample}" * (self.resample != "bilinear")
        if self.resize_width:
            text += f", from the middle of {self.resize_width}x{self.resize_height}"
        return text + f", from levels {self.black:g} to {self.white:g}" * self.is_deep

    @property
    def is_deep(self) -> bool:
        """Whether its images had more than 8 bits."""
        return self.black != self.white

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def is_vector(self) -> bool:
        return self.fit == VECTOR

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.is_vector else np.uint8)

    @property
    def nbytes(self) -> int:
        return self.channels * self.height * self.width * self.dtype.itemsize

    def takes(self, stored: "ImageFormat") -> bool:
        """Whether records that were converted to `stored` suit a model of this one."""
        levels = {(one.black, one.white) for one in (self, stored) if one.is_deep}
        return self == stored and len(levels) < 2

    def load(self, image: AnyImage) -> Pixels:
        """Prepare `image`, in Caffe's layout. An ImageError says why it cannot be."""
        if isinstance(image, prepare.ImageError):
            raise image
        vector = isinstance(image, Record) and image.values.ndim == 1
        if vector != self.is_vector:
            kind = "a plain vector" if vector else "an image"
            raise prepare.ImageError(f"it is {kind}, where the format is {self}")
        if not isinstance(image, Record):
            pixels = prepare.prepare(image, vars(self))
        elif vector:
            return self._vector(image.values)
        elif image.format == self:
            pixels = image.values
        elif self.fit == "face" and (
            image.format is None or image.format.fit != "face"
        ):
            pixels = prepare.prepare(image.values, vars(self))
        else:
            pixels = prepare.resize(image.values, vars(self))
        return pixels.transpose(2, 0, 1)[::-1]

    def stack(self, images: Sequence[Any]) -> Pixels | None:
        """All at once, if they are bytes that `load` would only rearrange."""
        kinds = set(map(type, images))
        ready = kinds == {Record} and all(each.format == self for each in images)
        if not (ready or (self._only_resizes and kinds in ({Record}, {np.ndarray}))):
            return None
        if kinds == {Record}:
            images = [record.values for record in images]
        shape = self.height, self.width, self.channels
        (found, dtype), *others = {(array.shape, array.dtype) for array in images}
        if others or (*found, 1)[:3] != shape or dtype != np.uint8 or self.is_vector:
            return None
        return np.ascontiguousarray(self._arranged(np.array(images)))

    def view(self, array: NDArray[Any]) -> Pixels | None:
        """One image or a batch without a copy, if `load` would only rearrange it."""
        if array.dtype != np.uint8 or not self._only_resizes:
            return None
        each = array.shape if prepare.is_one_image(array) else array.shape[1:]
        fits = (*each, 1)[:3] == (self.height, self.width, self.channels)
        return self._arranged(array) if fits and len(each) < 4 and array.size else None

    @property
    def _only_resizes(self) -> bool:
        return self.fit in ("stretch", "crop") and not self.resize_width

    def _arranged(self, array: NDArray[Any]) -> Pixels:
        whole = array.reshape(-1, self.height, self.width, self.channels)
        return whole.transpose(0, 3, 1, 2)[:, ::-1]

    def _vector(self, values: NDArray[Any]) -> Pixels:
        if len(values) != self.channels:
            raise prepare.ImageError(
                f"it has {len(values)} values, not {self.channels}"
            )
        if not float(np.abs(values).max()) <= float(np.finfo(np.float32).max):
            raise prepare.ImageError("it has values that are not finite")
        return values.reshape(self.shape)


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)
