"""Outputs that grow in their folder for hours, and so cannot be staged and swapped.

To overwrite one, its successor grows in the subfolder `REPLACEMENT`, where it can be
watched and resumed, and moves up only when it is finished.
"""

import os
from contextlib import suppress
from pathlib import Path

from centerloss.errors import Error
from centerloss.files import Kind, own_files, written

REPLACEMENT = "replacement"


def claim(folder: Path, kind: Kind, *names: str) -> None:
    """Record files that are about to be written, unless someone else's are there."""
    ours, paths = own_files(folder, kind) or set(), [folder / name for name in names]
    for path in paths:
        if os.path.lexists(path) and path not in ours:
            raise Error(f"{path} is in the way, and this command did not write it")
    written(folder, kind, *paths)


def discard(folder: Path, kind: Kind, keep_folder: bool) -> None:
    """Delete an output that came to nothing. Other files in its folder stay."""
    for file in own_files(folder, kind) or ():
        file.unlink(missing_ok=True)
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            if not (keep_folder and inner == str(folder)):
                os.rmdir(inner)
