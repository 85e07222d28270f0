"""`embed`'s output: a .npy file of features, and a .json file that names its rows."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.files import read_json, whole_file, write_json
from centerloss.metrics.arrays import SIMILARITY, Floats, Labels


def write_features(
    source: Source,
    batches: Iterable[tuple[Labels, Floats]],
    width: int,
    about: dict[str, Any],
    out: Path,
    overwrite: bool,
) -> None:
    """`batches` has rows of `source` and their features. Other rows get NaN."""
    if out.suffix != ".npy" or not out.parent.is_dir():
        raise Error(f"{out} must be a name ending in .npy, in a folder that exists")
    _check(out, overwrite)
    unreadable = np.ones(len(source), bool)
    with whole_file(out) as stage:
        with stage.open("wb") as file:
            shape = len(source), width
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()

            def put(row: Any, values: Any) -> None:
                file.seek(start + 4 * width * int(row))
                file.write(values.data)

            for read, features in batches:
                unreadable[read] = False
                cuts = np.flatnonzero(np.diff(read) > 1) + 1
                runs = np.split(features, cuts)
                for row, values in zip(read[[0, *cuts]], runs, strict=True):
                    put(row, values)
            for row in np.flatnonzero(unreadable):
                put(row, np.full(width, np.nan, np.float32))
        _check(out, overwrite)  # People save files while a long job runs.
        rows = range(len(source))
        index = about | {
            "similarity": SIMILARITY,
            "unreadable": np.flatnonzero(unreadable).tolist(),
            "rows": [source.title(row) for row in rows],
            "origins": [source.origin(row) for row in rows],
        }
        write_json(out.with_suffix(".json"), index)


def unreadable_rows(out: Path) -> list[int]:
    """The rows of NaN in what `write_features` wrote."""
    return list(read_json(out.with_suffix(".json"), "unreadable")["unreadable"])


def _check(array: Path, overwrite: bool) -> None:
    index = array.with_suffix(".json")
    if taken := [path for path in (index, array) if path.exists()]:
        if not _are_ours(array, index):
            raise Error(
                f"{taken[0]} exists, and embed did not write it; choose another name"
            )
        if not overwrite:
            raise Error(f"{taken[-1]} exists; choose another name or pass --overwrite")


def _are_ours(array: Path, index: Path) -> bool:
    with suppress(OSError, ValueError, EOFError, TypeError):
        rows = read_json(index, "rows")["rows"]
        if not array.exists():
            return True
        features = np.load(array, mmap_mode="r")
        return bool(features.dtype == np.float32 and len(features) == len(rows))
    return False
