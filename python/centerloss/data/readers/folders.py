"""Image files in a folder or an archive, labelled by their folders or their names."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from centerloss.data.images import is_image
from centerloss.data.readers import reid
from centerloss.data.readers.request import Request
from centerloss.data.readers.splits import divide, part_of
from centerloss.data.readers.trees import Tree
from centerloss.data.source import NO_CAMERA, PARTS, UNLABELLED, WHOLE, Parts, Source
from centerloss.errors import Error
from centerloss.files import MANIFEST

_Folder = tuple[str, ...]

# These mark folders whose pictures are our own plots, and no class's images.
_OUR_OUTPUT = {MANIFEST, "solver.prototxt", "compare.json", "evaluation.json"}
_OMNIGLOT = re.compile(r"character\d\d")  # Counted anew in each alphabet.


def open_tree(tree: Tree, request: Request) -> Parts:
    images, left_out = _sort_files(tree)

    def leave_out(folder: _Folder, reason: str) -> None:
        left_out.setdefault(folder, Counter())[reason] += len(images.pop(folder))

    depth, parts = 0, dict[str, str]()
    if request.labelled:
        for folder in reid.unused_folders(images):
            leave_out(
                folder, f"images in {folder[-1]}, which the protocol does not use"
            )
        depth, parts = _find_parts(tree, [folder for folder in images if folder])
        if parts and () in images:
            leave_out((), "images outside any part")
    below = _paths_in_parts(tree, images, depth if parts else None)
    classes = {path: "/".join(path) for path in below.values() if path}
    if not request.pattern and any(len(path) > 1 for path in classes):
        with request.finding_classes():
            classes = _nested_classes(tree, classes.keys())
    part_named = {name: part for part, name in parts.items()}
    first = next((part for part in PARTS if part in parts), WHOLE)

    def part_at(folder: _Folder) -> str:
        return part_named.get("".join(folder[depth : depth + 1]), first)

    def open_part(part: str) -> Source:
        files = sorted(
            (row, below[folder])
            for folder, rows in images.items()
            if part_at(folder) == part
            for row in rows
        )
        name = f"{tree.path} ({parts[part]})" if parts else str(tree.path)
        skipped = Counter[str]()
        for folder, reasons in left_out.items():
            skipped.update(reasons if part_at(folder) == part else ())
        source = _label(tree, files, classes, request, name=name, skipped=skipped)
        if not request.labelled:
            return source
        if not source.classes:
            raise Error(
                f"{name} has no class folders with images; put each class's images in "
                "a folder of its own, or find the class in the names with --pattern"
            )
        return source.select(
            source.labels != UNLABELLED, "images outside any class folder"
        )

    openers = {part: partial(open_part, part) for part in parts or [WHOLE]}
    return Parts(tree.path, openers)


def _sort_files(
    tree: Tree,
) -> tuple[dict[_Folder, list[int]], dict[_Folder, Counter[str]]]:
    """Each folder's images, and how many of its files are left out, by reason."""
    files: dict[str, list[int]] = {}
    ours = set()
    for row, path in enumerate(tree.names):
        folder, _, name = path.rpartition("/")
        files.setdefault(folder, []).append(row)
        if folder and name in _OUR_OUTPUT:
            ours.add(f"{folder}/")
    images: dict[_Folder, list[int]] = {}
    left_out: dict[_Folder, Counter[str]] = {}
    outputs = sorted(ours)
    for folder, rows in files.items():
        start = len(folder) + bool(folder)
        output = next(filter(f"{folder}/".startswith, outputs), "")
        kept, reasons = [], []
        for row in rows:
            name = tree.names[row][start:]
            hidden = name[0] == "." or "/." in f"/{folder}"
            if not is_image(name):
                if not hidden and not output:
                    reasons.append("files without an image extension")
            elif hidden:
                reasons.append("hidden images")
            elif output:
                reasons.append(f"images beside our own results in {tree.path / output}")
            else:
                kept.append(row)
        # macOS stores accents decomposed; the same name must match from anywhere.
        key = tuple(unicodedata.normalize("NFC", folder).split("/")) if folder else ()
        if kept:
            images.setdefault(key, []).extend(kept)
        if reasons:
            left_out.setdefault(key, Counter()).update(reasons)
    return images, left_out


def _find_parts(tree: Tree, folders: list[_Folder]) -> tuple[int, dict[str, str]]:
    """The depth at which the folders are divided into parts, and each part's name."""
    for depth in range(min(map(len, folders), default=0)):
        if parts := divide(folder[depth] for folder in folders):
            return depth, parts
    # Parts beside other folders: which part those belong to is anyone's guess.
    inner = {f[: d + 1] for f in folders for d in range(min(len(f) - 1, 4))}
    inner |= {f for f in folders if f[-1] in reid.FOLDERS}
    named: dict[_Folder, dict[str, str]] = {}
    for folder in sorted(inner):
        if part := part_of(folder[-1]):
            named.setdefault(folder[:-1], {})[part] = folder[-1]
    for parent, parts in named.items():
        if "train" in parts and len(parts) > 1:
            raise Error(
                f"{tree.path.joinpath(*parent)} has training and test folders "
                f"({', '.join(parts.values())}) beside other images; name one of those "
                "folders, or move the others away"
            )
    return 0, {}


def _paths_in_parts(
    tree: Tree, folders: Collection[_Folder], depth: int | None
) -> dict[_Folder, _Folder]:
    """Each folder's path without its part, and without folders that wrap all."""
    if depth is None:
        tops = {folder[:1] for folder in folders if folder}
        wrapped = tree.is_archive and len(tops) == 1
        return {folder: folder[wrapped:] for folder in folders}
    wrapped = len({folder[:depth] for folder in folders}) == 1
    inside: dict[str, set[_Folder]] = {}
    for folder in folders:
        inside.setdefault(folder[depth], set()).add(folder[depth + 1 : depth + 2])
    # As in seg_train/seg_train, which unpacking an archive of that name leaves.
    twice = {
        name: len(next_) == 1 and part_of("".join(min(next_))) == part_of(name)
        for name, next_ in inside.items()
    }
    return {
        f: (() if wrapped else f[:depth]) + f[depth + 1 + twice[f[depth]] :]
        for f in folders
    }


def _nested_classes(tree: Tree, folders: Collection[_Folder]) -> dict[_Folder, str]:
    """A class is named by its folder's path, unless an outer folder could be one."""
    if (
        all(_OMNIGLOT.fullmatch(f[-1]) for f in folders)
        and len({f[:-2] for f in folders}) == 1
    ):
        return {folder: "/".join(folder) for folder in folders}
    # A last folder that all have, such as "images", tells no classes apart.
    common = len(folders) > 1 and len({folder[-1] for folder in folders}) == 1
    paths = {f: f[:-1] if common and len(f) > 1 else f for f in folders}
    wrapper = os.path.commonpath(["/".join(path[:-1]) for path in paths.values()])
    wrapper += "/" * bool(wrapper)
    inside = sorted(path[wrapper.count("/") :] for path in paths.values())
    for place in (-1, 0):
        met: dict[str, _Folder] = {}
        for path in inside:
            if (other := met.setdefault(path[place], path)) != path:
                raise _unclear(tree, wrapper, other, path)
    return {folder: "/".join(path) for folder, path in paths.items()}


def _unclear(tree: Tree, wrapper: str, first: _Folder, second: _Folder) -> Error:
    return Error(
        f"{tree.path} has nested folders, and {'/'.join(first)} and {'/'.join(second)} "
        "could be one class or two. Say which folder is the class: --pattern "
        f"'^{re.escape(wrapper)}([^/]+)/' for the outer one, '([^/]+)/[^/]+$' for the "
        "inner one, or '(.+)/' for the whole path. If it holds several data sets, name "
        f"one, such as {wrapper}{first[0]}"
    )


def _label(
    tree: Tree,
    files: list[tuple[int, _Folder]],
    classes: dict[_Folder, str],
    request: Request,
    **rest: Any,
) -> Source:
    rows, folders = [row for row, _ in files], [folder for _, folder in files]
    names = [tree.names[row].rpartition("/")[2] for row in rows]
    labels, cameras = [classes.get(folder, UNLABELLED) for folder in folders], None
    if request.pattern:
        found = list(map(partial(_by_pattern, tree, request.pattern), folders, names))
        labels, cameras = [name for name, _ in found], [camera for _, camera in found]
    source = tree.source(rows, labels, cameras, **rest)
    if (named := reid.read_names(names)) is None:
        return source
    if request.pattern:
        return named.apply(source, labels)
    if len(set(folders)) == 1:
        return named.apply(source, None)
    people: dict[_Folder, str] = {}
    for folder, who in zip(folders, named.identities, strict=True):
        mixed = isinstance(who, str) and people.setdefault(folder, who) != who
        if mixed and request.labelled:
            raise Error(
                f"{tree.path} has the identities {people[folder]} and {who} in one of "
                f"its folders, '{'/'.join(folder)}'. Pass --pattern '^(-?\\d+)' if the "
                "names give the class, or '(.+)/' if the folders do. If it holds "
                "several data sets, name one"
            )
    return named.apply(source, labels)


def _by_pattern(
    tree: Tree, pattern: re.Pattern[str], folder: _Folder, name: str
) -> tuple[str, int]:
    text = "/".join((*folder, name)) if "/" in pattern.pattern else name
    match = pattern.search(unicodedata.normalize("NFC", text))
    named = match.groupdict() if match else {}
    camera = named.get("camera") or str(NO_CAMERA)
    group = pattern.groupindex.get("class", 1 + (pattern.groupindex.get("camera") == 1))
    if not (match and match[group]):
        raise Error(
            f"{tree.path}: the pattern '{pattern.pattern}' finds no class in '{text}'"
        )
    if not re.fullmatch(r"-?\d{1,9}", camera):
        raise Error(f"{tree.path}: the camera '{camera}' of '{text}' is not a number")
    return match[group], int(camera)
