"""Images as a center loss model takes them, by NumPy and Pillow, and OpenCV for faces.

    import prepare
    batch = prepare.load(["a.jpg", "b.png"])  # uint8 (N, rows, columns, RGB or grey)

`load` reads the size and the fit from the `model.json` beside this file. Training
prepared its images with this same code.
"""

import io
import json
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

if TYPE_CHECKING or __package__:
    from . import prepare_face, prepare_glyph
else:
    import prepare_face
    import prepare_glyph

# A file, a file's bytes, a PIL image, or an array of (rows, columns[, RGB[A]]).
Picture = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]
Format = Mapping[str, Any]  # As in model.json.
Box = tuple[int, int, int, int]  # Left, top, right and bottom, in the upright image.

MAX_JPEG_PIXELS = 500_000_000
_OVERSHOOT = 0.25  # The share of its range by which a deep image may pass it.
_ORIENTATION = 0x0112
_GREY_MODES = ("1", "L", "LA", "F")
_FACES_SIDE = 1280
_PILLOWS_LIMIT = threading.Lock()
if hasattr(os, "register_at_fork"):  # An exported model also runs on Windows.
    os.register_at_fork(
        before=_PILLOWS_LIMIT.acquire,
        after_in_parent=_PILLOWS_LIMIT.release,
        after_in_child=_PILLOWS_LIMIT.release,
    )


class ImageError(ValueError):
    """An image cannot be read or prepared."""


def load(
    images: Picture | Iterable[Picture],
    description: str | os.PathLike[str] | None = None,
) -> NDArray[np.uint8]:
    """Prepare one image, or a list of them, for the model of `description`."""
    format = read_format(description)
    one = isinstance(images, str | os.PathLike | bytes | Image.Image) or (
        isinstance(images, np.ndarray) and is_one_image(images)
    )
    listed: Any = [images] if one else images
    prepared = []
    for number, image in enumerate(listed):
        try:
            prepared.append(prepare(image, format))
        except ImageError as error:
            name = image if isinstance(image, str | os.PathLike) else f"image {number}"
            raise ImageError(f"cannot read {name}: {error}") from error
    return np.stack(prepared)


def read_format(description: str | os.PathLike[str] | None = None) -> Format:
    path = Path(description or Path(__file__).with_name("model.json"))
    return dict(json.loads(path.read_bytes())["format"])


def prepare(image: Picture, format: Format) -> NDArray[np.uint8]:
    """Decode `image`, turn it upright and fit it: uint8 (rows, columns, channels)."""
    if format["fit"] == "face":
        (_, pixels), *others = faces(image, format)
        if others:
            raise ImageError(f"it shows {len(others) + 1} faces, where one is needed")
        return pixels
    if format["fit"] == "glyph":
        with _decoded(image, format, prepare_glyph.WORKING_SIDE) as (picture, _):
            return _fit(prepare_glyph.isolate(picture, format["ink"])[1], format)
    with _decoded(image, format, 2 * max(_resized(format))) as (picture, _):
        return _fit(picture, format)


def faces(image: Picture, format: Format) -> list[tuple[Box, NDArray[np.uint8]]]:
    """The box and the aligned pixels of each face, from left to right."""
    found = []
    with _decoded(image, format, _FACES_SIDE) as (picture, shrunk):
        pixels = np.asarray(picture.convert("RGB"))
        for face in prepare_face.find_faces(pixels, format["detector"]):
            left, top, right, bottom = (round(float(end) * shrunk) for end in face.box)
            aligned = prepare_face.align(pixels, face, *_resized(format))
            found.append(((left, top, right, bottom), resize(aligned, format)))
    if not found:
        raise ImageError("it shows no face")
    return found


@contextmanager
def _decoded(
    image: Picture, format: Format, side: int
) -> Iterator[tuple[Image.Image, float]]:
    """Upright, opaque and of 8 bits; and by what factor decoding has shrunk it."""
    if isinstance(image, np.ndarray):
        _check_shape(image)
        image = _from_array(
            image if image.dtype == np.uint8 else _to_bytes(image, format)
        )
    with _opened(image) as picture:
        width = picture.width
        # JPEG decodes several times faster at a fraction of its size. The caller's own
        # picture must not change.
        if picture is not image and format.get("resample") != "opencv":
            picture.draft(None, (side, side))
        shrunk = width / picture.width
        yield _flatten(_upright(picture), format), shrunk


def resize(pixels: NDArray[np.uint8], format: Format) -> NDArray[np.uint8]:
    """Only the last step, for pixels that are ready but for their size or colours."""
    shape = format["height"], format["width"], format["channels"]
    if (*pixels.shape, 1)[:3] == shape and not format.get("resize_width"):
        return pixels.reshape(shape)
    return _fit(_from_array(pixels), format)


def is_one_image(array: NDArray[Any]) -> bool:
    return array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))


def inspect(image: Picture) -> tuple[int, int, int, bool]:
    """Channels, height and width once upright, and whether it has more than 8 bits."""
    if isinstance(image, np.ndarray):
        _check_shape(image)
        height, width, channels = (*image.shape, 1)[:3]
        return min(channels, 3), height, width, image.dtype != np.uint8
    with _opened(image) as picture:
        width, height = picture.size
        # Pillow gives a TIFF's size as it will be after the turn.
        if picture.format != "TIFF" and _orientation(picture) in (5, 6, 7, 8):
            width, height = height, width
        deep = _is_deep(picture)
        return 1 if deep or picture.mode in _GREY_MODES else 3, height, width, deep


def deep_values(image: Picture) -> NDArray[Any] | None:
    """The values of an image of more than 8 bits, as they are stored."""
    if isinstance(image, np.ndarray):
        return None if image.dtype == np.uint8 else image
    with _opened(image) as picture:
        return np.asarray(picture) if _is_deep(picture) else None


@contextmanager
def _opened(image: Any) -> Iterator[Image.Image]:
    try:
        if isinstance(image, Image.Image):
            yield image
            return
        # A stream and not a name: Pillow scrambles a turned TIFF that it can map.
        with ExitStack() as held:
            if isinstance(image, bytes):
                yield _decoder(io.BytesIO(image))
            else:
                yield _decoder(held.enter_context(open(image, "rb")))
    except UnidentifiedImageError:
        raise ImageError("it is not in a known image format") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise ImageError(getattr(error, "strerror", None) or str(error)) from error


def _decoder(file: IO[bytes]) -> Image.Image:
    if (head := file.read(25))[:3] != b"\xff\xd8\xff":
        picture = Image.open(file)
        bits: Any = head[24:] if picture.format == "PNG" else ()
        if isinstance(picture, TiffImagePlugin.TiffImageFile):
            bits = picture.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
        # Pillow keeps only the upper byte of 16-bit colour.
        if 16 in bits and not _is_deep(picture) and np.asarray(picture).max() < 16:
            raise ImageError("its 16-bit colours use 12 bits or fewer; save it with 8")
        return picture
    # Pillow refuses the largest phone photos, though a draft of one is small. Its limit
    # is the whole process's, so it is lifted only while the header is read.
    with _PILLOWS_LIMIT:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            picture = Image.open(file, formats=["JPEG"])
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    if picture.width * picture.height > MAX_JPEG_PIXELS:
        raise ImageError(
            f"it is {picture.width}x{picture.height}, and the limit is "
            f"{MAX_JPEG_PIXELS // 10**6} megapixels"
        )
    return picture


def _check_shape(array: NDArray[Any]) -> None:
    if not is_one_image(array) or not array.size:
        raise ImageError(f"its shape {array.shape} is not (rows, columns[, RGB])")


def _from_array(pixels: NDArray[np.uint8]) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _orientation(picture: Image.Image) -> Any:
    return picture.getexif().get(_ORIENTATION, 1)


def _upright(picture: Image.Image) -> Image.Image:
    """Load and turn it. A TIFF turns itself as it loads, and drops its tag."""
    picture.load()
    return picture if _orientation(picture) == 1 else ImageOps.exif_transpose(picture)


def _is_deep(picture: Image.Image) -> bool:
    return picture.mode[0] in "IF"


def _flatten(picture: Image.Image, format: Format) -> Image.Image:
    """Bring deep images to 8 bits, which Pillow would clip, and alpha onto white."""
    if _is_deep(picture):
        return Image.fromarray(_to_bytes(np.asarray(picture), format))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(white, picture.convert("RGBA"))
    return picture


def _to_bytes(values: NDArray[Any], format: Format) -> NDArray[np.uint8]:
    """Scale by the data set's black and white, and never by this image's own."""
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise ImageError("it has values that are not finite")
    black, white = format.get("black", 0), format.get("white", 0)
    if black == white:  # The data set had 8 bits, so only a type's whole range will do.
        white = 1 if values.dtype.kind in "fb" else 65535
        if white > 1 and 0 < high < 4096:
            raise ImageError(
                f"it has more than 8 bits but no value above {high:g}, so what stands "
                "for white is unknown; save it with 8 bits"
            )
    slack = _OVERSHOOT * (white - black)
    if low < black - slack or high > white + slack:
        raise ImageError(
            f"its values go from {low:g} to {high:g}, where {black:g} stands for black "
            f"and {white:g} for white; scale it so, or save it with 8 bits"
        )
    scaled = (values.astype(np.float32) - black) / np.float32((white - black) / 255)
    result: NDArray[np.uint8] = scaled.round().clip(0, 255).astype(np.uint8)
    return result


def _resized(format: Format) -> tuple[int, int]:
    """The width and height that an image has before its middle is cut out."""
    width, height = (
        format.get(f"resize_{k}") or format[k] for k in ("width", "height")
    )
    return width, height


def _fit(picture: Image.Image, format: Format) -> NDArray[np.uint8]:
    size, method = _resized(format), format.get("resample")
    mode = "L" if format["channels"] == 1 else "RGB"
    resample = Image.Resampling["BICUBIC" if method == "bicubic" else "BILINEAR"]
    if picture.mode != mode:
        picture = picture.convert(mode)
    if format["fit"] == "crop":
        picture = ImageOps.fit(picture, size, resample)
    elif picture.size != size and method != "opencv":
        picture = picture.resize(size, resample)
    pixels = np.frombuffer(picture.tobytes(), np.uint8)
    pixels = pixels.reshape(picture.height, picture.width, -1)
    if picture.size != size:
        pixels = _resize_as_opencv(pixels, size)
    left, top = (size[0] - format["width"]) // 2, (size[1] - format["height"]) // 2
    return pixels[top : top + format["height"], left : left + format["width"]]


def _resize_as_opencv(
    pixels: NDArray[np.uint8], size: tuple[int, int]
) -> NDArray[np.uint8]:
    """cv::resize's bilinear filter, which does not antialias."""
    values: NDArray[Any] = pixels
    for axis, length in enumerate(size[::-1]):
        old = values.shape[axis]
        places = ((np.arange(length) + 0.5) * old / length - 0.5).clip(0, old - 1)
        before = places.astype(int)
        low, high = (values.take(i, axis, mode="clip") for i in (before, before + 1))
        shares = (places - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        values = low * (1 - shares) + high * shares
    return np.asarray(values + 0.5, np.uint8)
