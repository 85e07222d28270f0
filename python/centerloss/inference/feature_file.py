"""`embed`'s output: a .npy file of features, and a .json file that names its rows."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from centerloss.data.opening import Inputs, open_images
from centerloss.errors import Error
from centerloss.files import read_json, whole_file, write_json
from centerloss.inference.model import Model
from centerloss.metrics.arrays import SIMILARITY


class Written(NamedTuple):
    rows: int
    unreadable: int  # Those rows hold NaN.


def write_features(
    model: Model, images: Inputs, out: Path, overwrite: bool = False, **reading: Any
) -> Written:
    if out.suffix != ".npy" or not out.parent.is_dir():
        raise Error(f"{out} must be a name ending in .npy, in a folder that exists")
    _check(out, overwrite)
    source, width = (
        open_images(images, model.run.format, **reading),
        model.feature_width,
    )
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

            for batch, blobs in model.outputs(source):
                unreadable[batch.rows] = False
                cuts = np.flatnonzero(np.diff(batch.rows) > 1) + 1
                runs = np.split(blobs[model.run.feature], cuts)
                for row, values in zip(batch.rows[[0, *cuts]], runs, strict=True):
                    put(row, values)
            for row in np.flatnonzero(unreadable):
                put(row, np.full(width, np.nan, np.float32))
        _check(out, overwrite)  # People save files while a long job runs.
        rows = range(len(source))
        index = {
            "weights": str(model.weights),
            "weights_digest": model.digest,
            "similarity": SIMILARITY,
            "unreadable": np.flatnonzero(unreadable).tolist(),
            "rows": [source.title(row) for row in rows],
            "origins": [source.origin(row) for row in rows],
        }
        write_json(out.with_suffix(".json"), index)
    return Written(len(source), int(unreadable.sum()))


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
