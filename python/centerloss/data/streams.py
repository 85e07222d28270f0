"""Reading binary records from files that may be compressed or damaged."""

import gzip
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import IO, cast

# What the decompressors raise on a damaged stream.
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def open_binary(path: Path) -> IO[bytes]:
    opener = {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix.lower(), open)
    return cast("IO[bytes]", opener(path, "rb"))  # type: ignore[operator]


def plain_name(name: str) -> str:
    """A file name in lower case, without the ending that compression added."""
    return name.lower().removesuffix(".gz").removesuffix(".xz")
