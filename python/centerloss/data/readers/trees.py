"""The files in a folder, a zip or a tar, as one list of names."""

import io
import os
import posixpath
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from centerloss.data.images import AnyImage
from centerloss.data.readers.streams import DAMAGE
from centerloss.data.source import Rows, Source, natural_order
from centerloss.errors import Error
from centerloss.preparation.prepare import ImageError

_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_LITTER = {"__macosx", "@eadir", "desktop.ini", "thumbs.db", ".git", ".ds_store"}
_BLOCK = 512  # A tar pads each member to whole blocks.
_MAX_MEMBER_BYTES = 1 << 30
_TOO_LARGE = "it unpacks to more than 1 GiB"


@dataclass(frozen=True)
class Tree:
    path: Path
    names: list[str]  # Below `path`, with "/" between folders.
    read: Callable[[Rows], Iterator[AnyImage]]  # A file's path, or a member's bytes.
    open: Callable[[str], AbstractContextManager[IO[bytes]]]  # By name.
    is_archive: bool = True

    def source(
        self,
        files: ArrayLike,
        labels: Iterable[str | int],
        cameras: ArrayLike | None = None,
        **rest: Any,
    ) -> Source:
        """The `files` that have these places among the names, which must ascend."""
        rows, start = np.asarray(files, np.int64), prefix_of(self.path)
        return Source.of(
            rest.pop("name", self.path),
            labels,
            lambda row: start + self.names[rows[row]],
            lambda some: self.read(rows[some]),
            cameras,
            files=True,
            **rest,
        )


def prefix_of(folder: Path) -> str:
    """What to put before a name to get its path, as `folder / name` would."""
    return str(folder / "_")[:-1]


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that a system leaves behind."""
    return name.startswith("._") or name.lower() in _LITTER


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", *_TARS))


def of_folder(path: Path) -> Tree:
    """In natural order, a folder's own files first, following links."""
    names: list[str] = []
    start = prefix_of(path)
    waiting: list[tuple[str, tuple[Any, ...]]] = [("", ())]
    while waiting:
        folder, above = waiting.pop()
        try:
            status = os.stat(start + folder or ".")
            if (identity := (status.st_dev, status.st_ino)) in above:
                continue  # A link that leads back up.
            with os.scandir(start + folder or ".") as scan:
                is_folder = {e.name: e.is_dir() for e in scan if not is_litter(e.name)}
        except PermissionError:
            if "/." in f"/{folder}" or folder == "lost+found/":
                continue
            raise
        inside = sorted(is_folder, key=natural_order)
        names += [folder + name for name in inside if not is_folder[name]]
        above = (*above, identity)
        waiting += [(f"{folder}{n}/", above) for n in inside[::-1] if is_folder[n]]

    def read(rows: Rows) -> Iterator[str]:
        return (start + names[row] for row in rows)

    return Tree(path, names, read, lambda name: open(start + name, "rb"), False)


def of_archive(path: Path) -> Tree:
    return _of_zip(path) if path.suffix.lower() == ".zip" else _of_tar(path)


@contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, UnicodeError, tarfile.TarError) as error:
        raise Error(f"{path} is cut off or damaged ({error})") from error
    except RuntimeError as error:  # A password, or a method that Python lacks.
        raise Error(f"cannot open {path} ({error}); unpack it first") from error


def _member_name(stored: str) -> str:
    """Its plain path, or "" for litter."""
    name = posixpath.normpath(stored.replace("\\", "/")).lstrip("/")
    return "" if any(map(is_litter, name.split("/"))) else name


def _of_zip(path: Path) -> Tree:
    """In the order that the unpacked folder would have."""
    with _unpacking(path):
        try:  # It closes when the tree is dropped.
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError as error:
            raise Error(
                f"{path} has the name {error.object!r}, which is not UTF-8. Unpack it "
                "first in its own encoding, as with `unzip -O gbk`"
            ) from None
    members = {
        _member_name(m.filename): m for m in archive.infolist() if not m.is_dir()
    }
    folders: dict[str, list[str]] = {}
    for name in filter(None, members):
        folders.setdefault(name.rpartition("/")[0], []).append(name)
    names = [
        name
        for folder in sorted(folders, key=lambda f: [*map(natural_order, f.split("/"))])
        for name in sorted(folders[folder], key=natural_order)
    ]

    def content(member: zipfile.ZipInfo) -> AnyImage:
        if member.file_size > _MAX_MEMBER_BYTES:
            return ImageError(_TOO_LARGE)
        try:
            return archive.read(member)
        except (*DAMAGE, ValueError) as error:
            return ImageError(f"the zip is damaged there ({error})")

    def read(rows: Rows) -> Iterator[AnyImage]:
        with _unpacking(path):
            yield from (content(members[names[row]]) for row in rows)

    @contextmanager
    def open_member(name: str) -> Iterator[IO[bytes]]:
        with _unpacking(path), archive.open(members[name]) as file:
            yield file

    return Tree(path, names, read, open_member)


def _of_tar(path: Path) -> Tree:
    """In the archive's own order, since a compressed one can only be read forward."""
    members: dict[str, tarfile.TarInfo] = {}
    with _unpacking(path), tarfile.open(path) as archive:
        end = tarfile.TarInfo()
        for member in archive:
            if not member.isdir() and (name := _member_name(member.name)):
                linked = members.get(_member_name(member.linkname))
                members[name] = linked or member
            end.offset_data = member.offset_data - member.size // -_BLOCK * _BLOCK
            end.size = 0 if member.issparse() else _BLOCK
        # Python takes a file that is cut between two members for a whole one.
        if any(_content(archive, end)):
            raise EOFError("it has no end mark")
    names = list(members)

    def read(rows: Rows) -> Iterator[AnyImage]:
        with _unpacking(path), tarfile.open(path) as archive:
            for member in (members[names[row]] for row in rows):
                if not member.isfile():
                    yield ImageError("it is a link; pack the archive with `tar -h`")
                elif member.size > _MAX_MEMBER_BYTES:
                    yield ImageError(_TOO_LARGE)
                else:
                    yield _content(archive, member)

    def open_member(name: str) -> IO[bytes]:
        content = next(read(np.array([names.index(name)])))
        if not isinstance(content, bytes):
            raise Error(f"cannot read {path}/{name}: {content}")
        return io.BytesIO(content)

    return Tree(path, names, read, open_member)


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member)
    return file.read() if file else b""
