"""MXNet's RecordIO files, as insightface ships its faces in `train.rec`.

A record is a magic number, a length with a part code in its top three bits, and a
payload padded to four bytes. The payload is a header, perhaps some float labels, and
an encoded image. The records that list each identity's range hold no image.
"""

import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from centerloss.data.readers.tables import numbered_lines
from centerloss.data.source import Rows, Source
from centerloss.errors import Error
from centerloss.report import progress

_MAGIC = struct.pack("<I", 0xCED7230A)
_FRAME = struct.Struct("<4sI")
_HEADER = struct.Struct("<IfQQ")  # How many labels follow, a label, and two ids.
_WHOLE, _LAST = 0, 3


def file_of(path: Path) -> Path:
    """The .rec file that `path` would stand for."""
    return path if path.suffix.lower() == ".rec" else path / "train.rec"


def open_rec(path: Path) -> Source:
    """The records that the .idx file lists, or all if there is none."""
    keys, offsets, labels = array("q"), array("q"), array("q")
    with path.open("rb") as file, progress("checking", 0, "record") as bar:
        for key, offset in _places(file, path):
            label, image = _read_record(file, offset, path)
            if image:
                if not label.is_integer() or abs(label) > 2**24:
                    raise Error(f"{path}#{key}: the label {label} is not a class")
                keys.append(key)
                offsets.append(offset)
                labels.append(int(label))
            bar.update()

    def read(rows: Rows) -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from (_read_record(file, offsets[row], path)[1] for row in rows)

    return Source.of(path, np.array(labels), lambda row: f"{path}#{keys[row]}", read)


def _places(file: IO[bytes], path: Path) -> Iterator[tuple[int, int]]:
    """Each record's key and offset. The caller reads each before it takes the next."""
    index = path.with_suffix(".idx")
    if not index.is_file():
        key, size = 0, path.stat().st_size
        while file.tell() < size:
            yield key, file.tell()
            key += 1
        return
    for number, line in numbered_lines(index.open("rb"), index):
        cells = line.split()
        if len(cells) != 2 or not all(c.isdecimal() and len(c) < 19 for c in cells):
            raise Error(
                f"{index}, line {number}: {line[:200]!r} is not a key and an offset"
            )
        yield int(cells[0]), int(cells[1])


def _read_record(file: IO[bytes], offset: int, path: Path) -> tuple[float, bytes]:
    try:
        file.seek(offset)
        pieces: list[bytes] = []
        code = -1
        while code not in (_WHOLE, _LAST):
            magic, word = _FRAME.unpack(file.read(_FRAME.size))
            code, length = divmod(word, 1 << 29)
            if magic != _MAGIC:
                raise ValueError("no record starts there")
            pieces.append(file.read(length))
            if len(pieces[-1]) < length:
                raise ValueError("it ends inside a record")
            file.read(-length % 4)
        payload = _MAGIC.join(pieces)
        floats, label, _, _ = _HEADER.unpack_from(payload)
        if floats:
            (label,) = struct.unpack_from("<f", payload, _HEADER.size)
    except (ValueError, OSError, struct.error) as error:
        raise Error(
            f"{path}, offset {offset}: the file is cut off, damaged or not RecordIO "
            f"({error})"
        ) from error
    return label, payload[_HEADER.size + 4 * floats :]
