"""Writing files and folders whole or not at all, and our versioned JSON."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from centerloss.errors import Error

PathLike = str | os.PathLike[str]
FORMAT_VERSION = 1
_STAGE = ".partial"


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` if the block succeeds."""
    stage = path.with_name(f"{_STAGE}-{os.getpid()}-{path.name}")
    try:
        yield stage
        stage.replace(path)
    finally:
        stage.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as stage:
        stage.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    versioned = {"version": FORMAT_VERSION, **content}
    write_text(path, json.dumps(versioned, ensure_ascii=False, indent=1) + "\n")


def read_json(path: Path, *required: str) -> dict[str, Any]:
    """Read what `write_json` wrote, and check that it has the `required` keys."""
    try:
        content = dict(json.loads(path.read_bytes()))
        version = int(content.pop("version"))
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"{path} is damaged or was not written by centerloss") from error
    if version > FORMAT_VERSION:
        raise Error(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade caffe-center-loss"
        )
    if missing := [key for key in required if key not in content]:
        raise Error(f"{path} is damaged: it lacks {', '.join(missing)}")
    return content


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other writers out of `folder`. A kill releases the lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another process is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)


def check_output(
    out: Path, markers: Iterable[str], overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    """Refuse `out` unless it is new, empty, or our own and `overwrite` is set.

    A folder is our own if it holds one of the files named in `markers`.
    """
    if not out.exists() or (out.is_dir() and not _entries(out)):
        return
    if not any((out / marker).is_file() for marker in markers):
        raise Error(
            f"{out} exists and holds something that this command did not write; "
            "choose another output folder"
        )
    if not overwrite:
        raise Error(f"{out} exists; choose another folder or pass --overwrite")
    for path in inputs:
        if path.resolve().is_relative_to(out.resolve()):
            raise Error(f"overwriting {out} would delete the input {path}")


@contextmanager
def whole_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder, whose contents replace those of `out` on success."""
    # An existing folder may be a mount point or the working directory, so it is
    # refilled and not renamed. The stage's name is fixed so that the next run
    # clears what a killed one left.
    refill = out.exists()
    stage = out / _STAGE if refill else out.with_name(f"{_STAGE}-{out.name}")
    stage.mkdir(parents=True, exist_ok=True)
    with locked(out if refill else stage):
        try:
            _clear(stage)
            yield stage
            if refill:
                _clear(out)
                for entry in _entries(stage):
                    entry.rename(out / entry.name)
            else:
                stage.rename(out)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if entry.name != _STAGE]


def _clear(folder: Path) -> None:
    for entry in _entries(folder):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
