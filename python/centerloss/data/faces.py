"""The fit "face": choosing a detector, and taking each face of a photo on its own."""

import base64
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from centerloss.data.images import AnyImage, ImageFormat, Record
from centerloss.data.source import Rows, Source
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.preparation import prepare, prepare_face
from centerloss.report import progress

SIDE = 112
_REPOSITORY, _FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
_MAX_BYTES = 16 << 20


def with_fit(
    format: ImageFormat, fit: str, detector: PathLike | None = None
) -> ImageFormat:
    """A format holds its detector, so that every run and export made from it does."""
    if fit != "face":
        if detector is not None:
            raise Error("--detector needs --fit face")
        return replace(format, fit=fit, detector="")
    try:
        prepare_face.opencv()
    except ImportError as error:
        raise Error(str(error)) from None
    path = Path(detector or _download())
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is larger than 16 MB")
        encoded = base64.b64encode(path.read_bytes()).decode()
        prepare_face.find_faces(np.zeros((32, 32, 3), np.uint8), encoded)
    except Exception as error:  # OpenCV's own, on a file of any other kind.
        raise Error(f"{path} is not YuNet's ONNX file: {str(error).strip()}") from error
    return replace(format, fit=fit, detector=encoded)


def _download() -> str:
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(_REPOSITORY, _FILE))
    except Exception as error:  # Its HTTP client's errors share no base class.
        raise Error(
            f"cannot fetch {_FILE} from {_REPOSITORY} on Hugging Face "
            f"({type(error).__name__}); pass a copy of YuNet with --detector FILE"
        ) from error


class Faces(NamedTuple):
    source: Source  # A record for each face, and an unreadable one where there is none.
    rows: Rows  # Of each record's image, in the source that was searched.
    boxes: list[prepare.Box | None]


def each_face(source: Source, format: ImageFormat) -> Faces:
    """With any other fit, or if `convert` aligned them, the images stay as they are."""
    if format.fit != "face" or source.prepared:
        return Faces(source, np.arange(len(source)), [None] * len(source))
    found: list[tuple[int, prepare.Box | None, int | AnyImage]] = []
    spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  It closes with `read`.
    with progress("finding faces", len(source), "image") as bar:
        for row, image in enumerate(source.read(np.arange(len(source)))):
            picture = image.values if isinstance(image, Record) else image
            try:
                if isinstance(picture, prepare.ImageError):
                    raise picture
                for box, pixels in prepare.faces(picture, vars(format)):
                    found.append((row, box, spool.tell()))
                    spool.write(pixels.tobytes())
            except prepare.ImageError as error:
                found.append((row, None, prepare.ImageError(str(error))))
            bar.update()

    def read(some: Rows) -> Iterator[AnyImage]:
        shape = format.height, format.width, format.channels
        for _, _, place in map(found.__getitem__, some):
            if isinstance(place, int):
                content = os.pread(spool.fileno(), format.nbytes, place)
                place = Record(np.ndarray(shape, np.uint8, content), format)
            yield place

    rows = np.array([row for row, _, _ in found])
    faces = replace(source.take(rows), read=read)
    return Faces(faces, rows, [box for _, box, _ in found])
