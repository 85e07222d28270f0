"""CASIA's GNT files of handwritten characters, loose or in the zips they come in.

A file is a run of records: the record's size (uint32), the character in GBK (two
bytes), width and height (uint16), all little-endian, then the rows of grey bytes.
"""

import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO

import numpy as np

from centerloss.data.images import MAX_SIDE, ImageFormat, Record, is_image
from centerloss.data.readers.streams import DAMAGE, open_binary, pick, plain_name
from centerloss.data.readers.trees import Tree
from centerloss.data.source import UNLABELLED, Source, merge
from centerloss.errors import Error
from centerloss.report import progress

_Opener = Callable[[], AbstractContextManager[IO[bytes]]]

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
    return _open_files({str(path): partial(open_binary, path) for path in paths})


def open_packed(tree: Tree) -> Source:
    """The GNT files in an archive."""
    names = [name for name in tree.names if name.lower().endswith(".gnt")]
    if not names:
        for name in tree.names:
            refuse_other_downloads(f"{tree.path}/{name}")
        raise Error(f"{tree.path} holds no images; if it holds other data, unpack it")
    if tree.path.suffix.lower() != ".zip":  # Each would unpack all that lie before it.
        raise Error(f"{tree.path} holds .gnt files; unpack it first")
    source = _open_files({f"{tree.path}/{n}": partial(tree.open, n) for n in names})
    beside = +Counter({"images beside GNT files": sum(map(is_image, tree.names))})
    return replace(source, name=str(tree.path), skipped=source.skipped + beside)


def _open_files(files: Mapping[str, _Opener]) -> Source:
    """Check and count every record, so that a fault shows before the long work."""
    sources, inks = [], list[int]()
    with progress("checking", len(files), "file") as bar:
        for name, opener in files.items():
            sources.append(_open_file(name, opener, inks))
            bar.update()
    # Scans are later given the darkness that these strokes have.
    format = replace(FORMAT, ink=sum(inks) // max(len(inks), 1))
    return replace(merge(sources), format=format)


def _open_file(name: str, opener: _Opener, inks: list[int]) -> Source:
    """Also adds the darkest level of some of its records to `inks`."""

    def records() -> Iterator[tuple[str, Record]]:
        with opener() as file:
            yield from read_records(file, name)

    def characters() -> Iterator[str | int]:
        for row, (character, record) in enumerate(records()):
            if character and row % 16 == 0:
                inks.append(int(record.values.min()))
            yield character or UNLABELLED

    source = Source.of(
        name,
        characters(),
        lambda row: f"{name}#{row}",
        lambda rows: (record for _, record in pick(records(), rows)),
    )
    return source.select(source.labels >= 0, "empty records")


def read_records(file: IO[bytes], name: str) -> Iterator[tuple[str, Record]]:
    """Each record's character and pixels. An empty record's character is ""."""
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
            character = _character(tag) if rows else ""
            if rows and not character:
                raise fault(f"the tag {tag.hex(' ')} is not a GBK character")
            yield character, Record(np.ndarray((height, width), np.uint8, rows))
            offset += size
    except DAMAGE as error:
        raise fault(f"the file is cut off or damaged ({error})") from error


@cache
def _character(tag: bytes) -> str:
    """The character that `tag` stands for, or "" if there is none."""
    text = tag.rstrip(b"\0").decode("gbk", errors="replace")
    return text if len(text) == 1 and text >= " " and text != "\ufffd" else ""


def refuse_other_downloads(name: str) -> None:
    if what := _NOT_GNT.get(name[-4:].lower()):
        raise Error(f"{name} is {what}")
