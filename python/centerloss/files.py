"""Writing files and folders whole or not at all, and never over someone else's.

An output folder has a manifest of the files that its command wrote. Nothing that
the manifest lacks is ever deleted or replaced.
"""

import csv
import fcntl
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from centerloss.errors import Error

PathLike = str | os.PathLike[str]
NEWEST_VERSION = 2
MANIFEST = ".centerloss-files.json"
_STAGE = ".centerloss-partial"
_READY = ".centerloss-ready"


@dataclass(frozen=True)
class Kind:
    """A kind of output folder.

    Format version 1 has no manifest. Such a folder is known by a `marker` that holds
    our JSON with `keys`, and its files by the patterns in `version1`.
    """

    name: str
    marker: str | tuple[str, ...]
    keys: tuple[str, ...] = ()
    version1: tuple[str, ...] = ()

    def markers(self, folder: Path) -> list[Path]:
        names = [self.marker] if isinstance(self.marker, str) else self.marker
        return [path for name in names for path in folder.glob(name)]


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` if the block succeeds."""
    stage = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield stage
        _replace(stage, path)
    finally:
        stage.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as stage:
        stage.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Mapping[str, Any], version: int = 1) -> None:
    versioned = {"version": version, **content}
    write_text(path, json.dumps(versioned, ensure_ascii=False, indent=1) + "\n")


def read_json(path: Path, *required: str) -> dict[str, Any]:
    """Read what `write_json` wrote, and check that it has the `required` keys."""
    try:
        content = dict(json.loads(path.read_bytes()))
        version = int(content.pop("version"))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Error(f"{path} is damaged or was not written by centerloss") from error
    if version > NEWEST_VERSION:
        raise Error(
            f"{path} has format version {version}, and this release reads up to "
            f"{NEWEST_VERSION}; upgrade caffe-center-loss"
        )
    if missing := [key for key in required if key not in content]:
        raise Error(f"{path} is damaged: it lacks {', '.join(missing)}")
    return content


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def as_text(cell: Any) -> Any:
        formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if formula else cell

    with (
        whole_file(path) as stage,
        stage.open("w", -1, "utf-8", "backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(as_text, header))
        writer.writerows(map(as_text, row) for row in rows)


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


def own_files(folder: Path, kind: Kind) -> set[Path] | None:
    """What `kind`'s command wrote in `folder`; None if the folder is not its own."""
    listed = _listed(folder, kind)
    return None if listed is None else set(_with_nested(listed))


def check_output(
    out: Path, kind: Kind, overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    """Refuse `out` unless it is new, empty, or our own and `overwrite` is set."""
    if (out / _READY).is_dir():  # A kill came in the middle of the exchange.
        with locked(out):
            _exchange(out, kind)
    if not os.path.lexists(out) or (out.is_dir() and set(os.listdir(out)) <= {_STAGE}):
        return
    ours = own_files(out, kind)
    if ours is None:
        raise Error(
            f"{out} exists and holds something that this command did not write; "
            "choose another output folder"
        )
    if not overwrite:
        raise Error(f"{out} exists; choose another folder or pass --overwrite")
    top = out.resolve()
    for path in inputs:
        if path.resolve().is_relative_to(top):
            inside = out / path.resolve().relative_to(top)
            if any(file.is_relative_to(inside) for file in ours):
                raise Error(f"overwriting {out} would delete the input {path}")


@contextmanager
def replacing(
    out: Path, kind: Kind, overwrite: bool, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield an empty folder, whose files replace our own in `out` on success."""
    check_output(out, kind, overwrite, inputs)
    # An existing folder may be a mount point or the working directory, so it is
    # refilled and not renamed. The stage's name is fixed so that the next run
    # clears what a killed one left.
    refill = out.exists()
    stage = out / _STAGE if refill else out.with_name(f"{_STAGE}-{out.name[:48]}")
    stage.mkdir(parents=True, exist_ok=True)
    with locked(out if refill else stage):
        try:
            for entry in stage.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            yield stage
            _write_manifest(stage, kind, _files_under(stage))
            move_in(stage, out, kind, overwrite)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def move_in(new: Path, out: Path, kind: Kind, overwrite: bool = True) -> None:
    """Move the whole output `new` into `out`, in place of our own files there."""
    if not os.path.lexists(out):
        new.rename(out)
        return
    # Checked again, because people save files while a long job runs.
    ours = (own_files(out, kind) if overwrite else None) or set()
    for file in _files_under(new):
        target = out / file.relative_to(new)
        blocked = [p for p in target.parents if os.path.lexists(p) and not p.is_dir()]
        if os.path.lexists(target) and target not in ours:
            blocked.append(target)
        if blocked:
            kept = new.rename(tempfile.mkdtemp(prefix="new-", dir=out))
            raise Error(
                f"{blocked[0]} is in the way, and this command did not write it. "
                f"Nothing was replaced; the new {kind.name} is in {kept}"
            )
    new.rename(out / _READY)
    try:
        _exchange(out, kind)
    except KeyboardInterrupt:
        _exchange(out, kind)
        raise


def written(folder: Path, kind: Kind, *files: Path) -> None:
    """Record files in `folder` as ours. A folder stands for what its manifest lists."""
    listed = _listed(folder, kind) or set()
    wanted = listed | {_inside(folder, file) for file in files}
    if wanted != listed or not (folder / MANIFEST).exists():
        _write_manifest(folder, kind, wanted)


def remove(folder: Path, kind: Kind, *files: Path) -> None:
    """Delete those of `files` that are recorded as ours."""
    listed = _listed(folder, kind) or set()
    if doomed := listed & {_inside(folder, file) for file in files}:
        _delete(folder, set(_with_nested(doomed)))
        _write_manifest(folder, kind, listed - doomed)


def _inside(folder: Path, file: Path) -> Path:
    """`file`, given by a path that leads through `folder` or starts in it."""
    for top in (folder, folder.absolute(), folder.resolve()):
        if file.is_relative_to(top):
            return folder / file.relative_to(top)
    return folder / file


def _listed(folder: Path, kind: Kind | None) -> set[Path] | None:
    if (folder / MANIFEST).is_file():
        manifest = read_json(folder / MANIFEST, "kind", "files")
        if kind and manifest["kind"] != kind.name:
            return None
        # A folder from someone else must not be able to name files outside itself.
        names = [Path(name) for name in manifest["files"]]
        inside = [n for n in names if n.parts and not {"..", "/"} & set(n.parts)]
        return {folder / name for name in [*inside, Path(MANIFEST)]}
    if kind is None:
        return None
    for marker in kind.markers(folder):
        with suppress(Error, OSError):
            read_json(marker, *kind.keys)
            found = [path for name in kind.version1 for path in folder.glob(name)]
            return {path for path in [marker, *found] if path.is_file()}
    return None


def _with_nested(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
        elif not path.is_symlink():
            yield from _with_nested(_listed(path, None) or ())


def _write_manifest(folder: Path, kind: Kind, files: Iterable[Path]) -> None:
    names = {str(file.relative_to(folder)) for file in files} - {MANIFEST}
    write_json(folder / MANIFEST, {"kind": kind.name, "files": sorted(names)})


def _files_under(folder: Path) -> list[Path]:
    return [Path(top, name) for top, _, names in os.walk(folder) for name in names]


def _exchange(out: Path, kind: Kind) -> None:
    """Empty the ready folder into `out`. After a kill, a second call finishes it.

    The marker is the first to go and the last to come, so a mixture never opens.
    """
    ready = out / _READY
    new = {out / path.relative_to(ready) for path in own_files(ready, kind) or ()}
    coming = {out / path.relative_to(ready): path for path in _files_under(ready)}
    if coming.pop(out / MANIFEST, None):
        old = own_files(out, kind) or set()
        _write_manifest(out, kind, old | new)
        markers = {out / path.relative_to(ready) for path in kind.markers(ready)}
        for path in markers:
            path.unlink(missing_ok=True)
        for target in sorted(coming, key=markers.__contains__):
            target.parent.mkdir(parents=True, exist_ok=True)
            _replace(coming[target], target)
        _delete(out, old - new)
        for top, _, _ in os.walk(ready):  # Empty folders too.
            (out / Path(top).relative_to(ready)).mkdir(exist_ok=True)
        _replace(ready / MANIFEST, out / MANIFEST)
    shutil.rmtree(ready, ignore_errors=True)


def _replace(new: Path, path: Path) -> None:
    if path.exists():  # A power cut must not leave an empty file in its place.
        with new.open("rb") as file:
            os.fsync(file.fileno())
    new.replace(path)


def _delete(folder: Path, files: set[Path]) -> None:
    """Delete `files`, and the folders inside `folder` that this leaves empty."""
    for file in files:
        file.unlink(missing_ok=True)
    parents = {p for file in files for p in file.relative_to(folder).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()
