"""CASIA's GNT files of handwritten characters, loose or in the zips they come in.

A file is a run of records: the record's size (uint32), the character in GBK (two
bytes), width and height (uint16), all little-endian, then the rows of grey bytes.
"""

import struct
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from centerloss.data.folders import is_litter
from centerloss.data.images import MAX_SIDE, ImageFormat
from centerloss.data.source import Sample, Source
from centerloss.data.streams import DAMAGE, open_binary, plain_name
from centerloss.errors import Error
from centerloss.report import progress

FORMAT = ImageFormat(1, 120, 120, "glyph")
_HEADER = struct.Struct("<I2sHH")
_NOT_GNT = {
    ".alz": "an ALZip archive; unpack it with `unalz` and convert the .gnt files in it",
    ".mpf": "a file of extracted features, not of images; download CASIA's Gnt zips",
    ".zip": "a zip inside a zip; unpack the outer one first",
}


@cache
def gb2312_level1() -> frozenset[str]:
    """The 3,755 common characters that the ICDAR-2013 competition used."""
    codes = (bytes((a, b)) for a in range(0xB0, 0xD8) for b in range(0xA1, 0xFF))
    return frozenset(code.decode("gbk") for code in codes if code <= b"\xd7\xf9")


def is_gnt(name: str) -> bool:
    return plain_name(name).endswith(".gnt")


def is_download(name: str) -> bool:
    """Whether a file is one of the other kinds that CASIA offers."""
    return name.lower().endswith(tuple(_NOT_GNT))


def open_gnt(paths: Sequence[Path]) -> Source:
    """Check and count every record, so that a fault shows before the long work."""
    counts: Counter[str] = Counter()
    empty = 0
    with progress("checking", len(paths), "file") as bar:
        for path in paths:
            for sample in _read_path(path):
                if sample is None:
                    empty += 1
                else:
                    counts[sample.label] += 1
            bar.update()
    return Source(
        counts,
        lambda: (sample for path in paths for sample in _read_path(path) if sample),
        +Counter({"empty records": empty}),
        FORMAT,
    )


def read_records(file: IO[bytes], name: str) -> Iterator[Sample | None]:
    """Yield each record of one GNT stream, and None for an empty record."""
    offset = 0

    def fault(problem: str) -> Error:
        return Error(f"{name}, offset {offset}: {problem}")

    try:
        while (header := file.read(_HEADER.size)) or not offset:
            if len(header) < _HEADER.size:
                raise fault("the file is cut off in a record's header; fetch it again")
            size, tag, width, height = _HEADER.unpack(header)
            if size != _HEADER.size + width * height or max(width, height) > MAX_SIDE:
                raise fault(
                    f"a record of {size} bytes cannot hold a {width}x{height} image; "
                    "the file is damaged or is not GNT"
                )
            rows = file.read(width * height)
            if len(rows) < width * height:
                raise fault("the file is cut off in a record's image; fetch it again")
            if not rows:
                yield None
            elif character := _character(tag):
                pixels = np.frombuffer(rows, np.uint8).reshape(1, height, width)
                yield Sample(character, pixels)
            else:
                raise fault(f"the tag {tag.hex(' ')} is not a GBK character")
            offset += size
    except DAMAGE as error:
        raise fault(f"the file is cut off or damaged ({error})") from error


@cache
def _character(tag: bytes) -> str:
    """The character that `tag` stands for, or "" if there is none."""
    text = tag.rstrip(b"\0").decode("gbk", errors="replace")
    return text if len(text) == 1 and text >= " " and text != "\ufffd" else ""


def _read_path(path: Path) -> Iterator[Sample | None]:
    if path.suffix.lower() == ".zip":
        yield from _read_zip(path)
    else:
        _refuse_other_downloads(str(path))
        with open_binary(path) as file:
            yield from read_records(file, str(path))


def _read_zip(path: Path) -> Iterator[Sample | None]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [
                name
                for name in sorted(archive.namelist())
                if not any(map(is_litter, PurePosixPath(name).parts))
            ]
            members = [name for name in names if name.lower().endswith(".gnt")]
            if not members:
                for name in names:
                    _refuse_other_downloads(f"{path}: {name}")
                raise Error(f"{path} holds no .gnt files; if it has images, unpack it")
            for name in members:
                with archive.open(name) as file:
                    yield from read_records(file, f"{path}: {name}")
    except (*DAMAGE, UnicodeError) as error:
        raise Error(f"{path} is cut off or damaged ({error})") from error
    except RuntimeError as error:  # A password, or a method that Python lacks.
        raise Error(f"cannot open {path} ({error}); unpack it first") from error


def _refuse_other_downloads(name: str) -> None:
    if what := _NOT_GNT.get(name[-4:].lower()):
        raise Error(f"{name} is {what}")
