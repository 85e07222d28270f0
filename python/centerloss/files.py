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
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from centerloss.errors import Error

PathLike = str | os.PathLike[str]
NEWEST_VERSION = 3
MANIFEST = ".centerloss-files.json"
REPLACEMENT = "replacement"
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


def check_output(
    out: Path, kind: Kind, overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    """`OutputFolder.check`, for a command to refuse its output before any work."""
    OutputFolder(out, kind).check(overwrite, inputs)


def replacing(
    out: Path, kind: Kind, overwrite: bool, inputs: Iterable[Path] = ()
) -> AbstractContextManager[Path]:
    """`OutputFolder.stage`, for a command that writes its output in one go."""
    return OutputFolder(out, kind).stage(overwrite, inputs)


class OutputFolder:
    """The folder that a command writes, with the manifest of its own files there.

    A quick output is written by `stage`, and one that takes hours by `grow`. Either
    takes the old one's place only when it is whole. Inside `with`, the folder exists
    and other writers are kept out, `caffe train` among them.
    """

    def __init__(self, path: Path, kind: Kind) -> None:
        self.path, self.kind = path, kind
        self._holds: list[ExitStack] = []  # For each `with`. The first has the lock.

    def __enter__(self) -> "OutputFolder":
        with ExitStack() as hold:
            if not self._holds:
                if not os.path.lexists(self.path):
                    self.path.mkdir(parents=True)
                    hold.callback(_remove_if_empty, self.path)
                hold.enter_context(_locked(self.path))
                self._finish_move()
            self._holds.append(hold.pop_all())
        return self

    def __exit__(self, *raised: object) -> None:
        self._holds.pop().close()

    def recover(self) -> None:
        """Finish a move that a kill interrupted. Readers call this first."""
        if (self.path / _READY).is_dir():
            with self:
                pass

    @property
    def files(self) -> set[Path] | None:
        """What the command wrote here; None if the folder is not its own."""
        listed = _listed(self.path, self.kind)
        return None if listed is None else set(_with_nested(listed))

    @property
    def has_output(self) -> bool:
        return bool(self.kind.markers(self.path)) and self.files is not None

    def check(self, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        """Refuse the folder unless it is new, empty, or ours and `overwrite` is set."""
        out = self.path
        self.recover()
        if not os.path.lexists(out) or (
            out.is_dir() and set(os.listdir(out)) <= {_STAGE}
        ):
            return
        if (ours := self.files) is None:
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
    def stage(self, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
        """Yield an empty folder, whose files replace our own on success."""
        self.check(overwrite, inputs)
        if self.path.exists():  # It may be a mount point, so it is not renamed.
            staging = self.scratch()
        else:
            beside = self.path.with_name(f"{_STAGE}-{self.path.name[:48]}")
            staging = _emptied(beside, OutputFolder(beside, self.kind))
        with staging as stage:
            yield stage
            _write_manifest(stage, self.kind, _files_under(stage))
            self._commit(stage, overwrite)

    def scratch(self) -> AbstractContextManager[Path]:
        """An empty subfolder, which is deleted afterwards."""
        return _emptied(self.path / _STAGE, self)

    @property
    def replacement(self) -> "OutputFolder":
        return OutputFolder(self.path / REPLACEMENT, self.kind)

    @contextmanager
    def grow(self, replace: bool) -> Iterator["OutputFolder"]:
        """Yield the folder to work in, where an output can be watched and resumed.

        That is this one or, to `replace` what it holds, its `replacement`, which moves
        in on success and otherwise stays.
        """
        with self, self.replacement if replace else self as folder:
            try:
                yield folder
                if replace:
                    self._commit(folder.path, overwrite=True)
            finally:
                if replace:
                    _remove_if_empty(folder.path)

    def claim(self, *names: str) -> None:
        """Record files that are about to be written, unless another's are there."""
        ours, paths = self.files or set(), [self.path / name for name in names]
        for path in paths:
            if os.path.lexists(path) and path not in ours:
                raise Error(f"{path} is in the way, and this command did not write it")
        self.record(*paths)

    def record(self, *files: Path) -> None:
        """Record `files` as ours. A folder stands for what its manifest lists."""
        listed = _listed(self.path, self.kind) or set()
        wanted = listed | set(map(self._inside, files))
        if wanted != listed or not (self.path / MANIFEST).exists():
            _write_manifest(self.path, self.kind, wanted)

    def remove(self, *files: Path) -> None:
        """Delete those of `files` that are recorded as ours."""
        listed = _listed(self.path, self.kind) or set()
        if doomed := listed & set(map(self._inside, files)):
            _delete(self.path, set(_with_nested(doomed)))
            _write_manifest(self.path, self.kind, listed - doomed)

    def discard(self) -> None:
        """Delete an output that came to nothing. Other files in its folder stay."""
        _delete(self.path, self.files or set())
        for inner, _, _ in os.walk(self.path, topdown=False):
            if Path(inner) != self.path:
                _remove_if_empty(Path(inner))

    def _inside(self, file: Path) -> Path:
        """`file`, given by a path that leads through this folder or starts in it."""
        for top in (self.path, self.path.absolute(), self.path.resolve()):
            if file.is_relative_to(top):
                return self.path / file.relative_to(top)
        return self.path / file

    def _commit(self, new: Path, overwrite: bool) -> None:
        """Move the whole output `new` in, in place of our own files."""
        out = self.path
        if not os.path.lexists(out):
            new.rename(out)
            return
        # Checked again, because people save files while a long job runs.
        ours = (self.files if overwrite else None) or set()
        for file in _files_under(new):
            target = out / file.relative_to(new)
            blocked = [
                p for p in target.parents if os.path.lexists(p) and not p.is_dir()
            ]
            if os.path.lexists(target) and target not in ours:
                blocked.append(target)
            if blocked:
                kept = new.rename(tempfile.mkdtemp(prefix="new-", dir=out))
                raise Error(
                    f"{blocked[0]} is in the way, and this command did not write it. "
                    f"Nothing was replaced; the new {self.kind.name} is in {kept}"
                )
        with self:
            new.rename(out / _READY)  # From here on, the new output is the output.
            try:
                self._finish_move()
            except KeyboardInterrupt:
                self._finish_move()
                raise

    def _finish_move(self) -> None:
        """Empty the ready folder into this one. After a kill, another call goes on.

        The marker is the first to go and the last to come, so a mixture never opens.
        """
        out, ready = self.path, self.path / _READY
        if (ready / MANIFEST).is_file():
            if (listed := OutputFolder(ready, self.kind).files) is None:
                return  # Another command's.
            old, new = self.files or set(), {out / p.relative_to(ready) for p in listed}
            coming = {out / p.relative_to(ready): p for p in _files_under(ready)}
            del coming[out / MANIFEST]
            _write_manifest(out, self.kind, old | new)
            markers = {out / p.relative_to(ready) for p in self.kind.markers(ready)}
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


@contextmanager
def _emptied(folder: Path, lock: OutputFolder) -> Iterator[Path]:
    """Such a folder has a fixed name, so that the next job clears a killed one's."""
    with lock:
        try:
            folder.mkdir(exist_ok=True)
            for entry in folder.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A kill releases the lock. Caffe's `SnapshotClaim` takes the same one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another process is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)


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
        _remove_if_empty(folder / parent)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
