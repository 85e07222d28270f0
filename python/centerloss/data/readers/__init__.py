"""The registry: every kind of data that a path can hold, and who reads it.

Adding a kind is one module here, and one line in `READERS`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from centerloss.data import dataset, records
from centerloss.data.images import is_image
from centerloss.data.readers import (
    arrays,
    folders,
    gnt,
    idx,
    lists,
    lmdbs,
    recordio,
    reid,
    tables,
    trees,
)
from centerloss.data.readers.request import Request
from centerloss.data.readers.splits import divide
from centerloss.data.source import PARTS, Parts, Source, merge
from centerloss.errors import Error
from centerloss.files import OutputFolder


class Reader(NamedTuple):
    kind: str  # As a message lists it.
    claims: Callable[[Path], bool]
    open: Callable[[Path, Request], Source | Parts]


def open_path(path: Path, request: Request) -> Parts:
    if not path.exists():
        raise Error(f"{path} does not exist")
    OutputFolder(path, dataset.KIND).recover()
    reader = reader_of(path)
    if is_image(path.name) and not reader:
        raise Error(f"{path} is a single image; give a folder of class folders")
    try:
        opened = reader.open(path, request) if reader else _open_other(path, request)
    except OSError as error:
        raise Error(
            f"cannot read {error.filename or path}: {error.strerror}"
        ) from error
    return opened if isinstance(opened, Parts) else Parts.whole(opened)


def reader_of(path: Path) -> Reader | None:
    return next((reader for reader in READERS if reader.claims(path)), None)


def _open_other(path: Path, request: Request) -> Parts:
    """A list may have any name."""
    gnt.refuse_other_downloads(str(path))
    with path.open("rb") as file:
        is_text = b"\0" not in file.read(4096)
    if is_text and (parts := lists.open_list(path, request)):
        return parts
    kinds = ", ".join(reader.kind for reader in READERS)
    raise Error(f"{path} is of an unknown kind; the known ones are: {kinds}")


def _open_list(path: Path, request: Request) -> Parts:
    if parts := lists.open_list(path, request):
        return parts
    raise Error(f"{path} has no lines that name an image, such as 'image.png 3'")


def _open_folder(path: Path, request: Request) -> Source | Parts:
    if sets := [file.name for file in idx.find(path, "images").values()]:
        if parts := divide(sets):
            return _divided(path, parts, request)
        if len(sets) > 1:
            names = ", ".join(sets)
            raise Error(f"{path} holds several sets of IDX files; name one of {names}")
        return idx.open_idx(path / sets[0])

    tree = trees.of_folder(path)
    shown = [name for name in tree.names if "/." not in f"/{name}"]
    packed = [name for name in shown if not is_image(name)]
    # An LMDB that lies deeper is some command's output, saved among the images.
    stored = [n.partition("/")[0] for n in packed if n.partition("/")[2] == "data.mdb"]
    if parts := {n: n for n in stored if n in PARTS} or divide(stored):
        return _divided(path, parts, request)
    loose = [name for name in packed if gnt.is_gnt(name)]
    downloads = [n for n in packed if trees.is_archive(n) or gnt.is_download(n)]
    if loose and downloads:
        raise Error(
            f"{path} holds both .gnt files and downloads such as {downloads[0]}, "
            "which may be the same samples twice; name the ones to use"
        )
    pictures = len(shown) - len(packed)
    in_folders = any("/" in name and is_image(name) for name in shown)
    # A picture beside some downloads is only their cover.
    cover = downloads and request.labelled and not request.pattern
    if not loose and (in_folders or (pictures and not cover)):
        return _open_tree(tree, request)
    files = loose or downloads or [n for n in packed if _is_container(path / n)]
    if parts := divide(name.partition("/")[0] for name in files):
        return _divided(path, parts, request)
    if loose:
        whole = gnt.open_gnt([path / name for name in loose])
    elif downloads:
        whole = merge([open_path(path / name, request).pick() for name in downloads])
    else:
        hint = f"; did you mean {path / files[0]}?" if files else ""
        raise Error(f"{path} holds no images{hint}")
    beside = +Counter({"images beside archives or GNT files": pictures})
    return replace(whole, name=str(path), skipped=whole.skipped + beside)


def _is_container(file: Path) -> bool:
    known = file.name == "data.mdb" or reader_of(file)
    return bool(known) and not file.stem.lower().startswith(("readme", "licen"))


def _divided(path: Path, names: Mapping[str, str], request: Request) -> Parts:
    def open_part(name: str) -> Source:
        return open_path(path / name, request).pick()

    return Parts(path, {part: partial(open_part, name) for part, name in names.items()})


def _open_archive(path: Path, request: Request) -> Source | Parts:
    tree = trees.of_archive(path)
    if any(map(gnt.is_gnt, tree.names)) or not any(map(is_image, tree.names)):
        return gnt.open_packed(tree)
    return _open_tree(tree, request)


def _open_tree(tree: trees.Tree, request: Request) -> Parts:
    listed = request.labelled and not request.pattern and reid.open_msmt17(tree)
    return listed or folders.open_tree(tree, request)


def _named(test: Callable[[str], bool] | Iterable[str]) -> Callable[[Path], bool]:
    if callable(test):
        return lambda path: test(path.name)
    return lambda path: path.name.lower().endswith(tuple(test))


READERS = (
    Reader("LMDB", records.is_lmdb, lambda path, _: lmdbs.open_lmdb(path)),
    Reader(
        "insightface's train.rec",
        lambda path: recordio.file_of(path).is_file(),
        lambda path, _: recordio.open_rec(recordio.file_of(path)),
    ),
    Reader("folders of images", Path.is_dir, _open_folder),
    Reader("zip and tar archives", _named(trees.is_archive), _open_archive),
    Reader("GNT", _named(gnt.is_gnt), lambda path, _: gnt.open_gnt([path])),
    Reader("IDX", _named(idx.is_idx), lambda path, _: idx.open_idx(path)),
    Reader(".npz and .npy", _named((".npz", ".npy")), arrays.open_file),
    Reader("lists and CSV files", _named(tables.SUFFIXES), _open_list),
)
