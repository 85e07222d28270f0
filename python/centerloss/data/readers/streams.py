"""Reading binary records from files that may be compressed or damaged."""

import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import compress, islice
from pathlib import Path
from typing import IO, TypeVar, cast

import numpy as np

from centerloss.data.source import Rows

Item = TypeVar("Item")

# What the decompressors raise on a damaged stream.
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def open_binary(path: Path) -> IO[bytes]:
    opener = {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix.lower(), open)
    return cast("IO[bytes]", opener(path, "rb"))  # type: ignore[operator]


def pick(items: Iterable[Item], rows: Rows) -> Iterator[Item]:
    """Some ascending `rows` of what can only be read from its start."""
    wanted = np.zeros(rows.max(initial=-1) + 1, bool)
    wanted[rows] = True
    return compress(islice(items, len(wanted)), wanted.tobytes())


def plain_name(name: str) -> str:
    """A file name in lower case, without the ending that compression added."""
    return name.lower().removesuffix(".gz").removesuffix(".xz")
