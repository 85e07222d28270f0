"""Telling what kind of data a path holds."""

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from centerloss.data import folders, gnt, idx
from centerloss.data.dataset import is_lmdb, open_lmdb
from centerloss.data.images import ImageFormat, natural_shape
from centerloss.data.source import Source
from centerloss.errors import Error

DEFAULT_MAX_SIDE = 128
_SPLITS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation"},
    "test": {"test", "testing", "t10k"},
}


def open_source(path: Path, root: Path | None = None) -> Source:
    """Open IDX files, class folders, a list file, GNT files or an LMDB."""
    if path.is_dir():
        source = _open_folder(path)
    elif not path.exists():
        raise Error(f"{path} does not exist")
    elif gnt.is_gnt(path.name) or gnt.is_download(path.name):
        source = gnt.open_gnt([path])
    elif idx.is_idx(path.name):
        source = idx.open_idx(path)
    elif folders.is_image(path.name):
        raise Error(f"{path} is a single image; give a folder of class folders")
    else:
        source = folders.open_list(path, root)
    if not source.counts:
        raise Error(f"{path} holds no images")
    return source


def _open_folder(path: Path) -> Source:
    if is_lmdb(path):
        return open_lmdb(path)
    if pairs := list(idx.find(path, "images").values()):
        if len(pairs) > 1:
            names = ", ".join(pair.name for pair in pairs)
            raise Error(f"{path} holds several sets of IDX files; name one of {names}")
        return idx.open_idx(pairs[0])
    casia, has_images = [], False
    for folder, files in folders.walk(path):
        casia += [folder / n for n in files if gnt.is_gnt(n) or gnt.is_download(n)]
        has_images |= folder != path and any(map(folders.is_image, files))
    loose = [file for file in casia if gnt.is_gnt(file.name)]
    if loose and len(loose) < len(casia):
        archive = next(file for file in casia if not gnt.is_gnt(file.name))
        raise Error(
            f"{path} holds both .gnt files and downloads such as {archive.name}, "
            "which may be the same samples twice; name the ones to use"
        )
    if loose or (casia and not has_images):
        return gnt.open_gnt(casia)
    source = folders.open_folders(path)
    tops = {_split_of(name.split("/")[0]) for name in source.counts if "/" in name}
    if "train" in tops and tops & {"val", "test"}:
        raise Error(
            f"{path} has training and test folders, whose classes would be kept "
            "apart as 'train/x' and 'test/x'; name one of those folders"
        )
    return source


def find_splits(path: Path) -> dict[str, Path]:
    """The "train", "val" and "test" parts of a folder that is divided so, or {}."""
    if not path.is_dir():
        return {}
    entries = [e for e in sorted(path.iterdir()) if not folders.is_litter(e.name)]
    for parts in (
        [path / name for name in _SPLITS if is_lmdb(path / name)],
        list(idx.find(path, "images").values()),
        [entry for entry in entries if gnt.is_gnt(entry.name)],
        [entry for entry in entries if entry.is_dir()],
    ):
        splits = {_split_of(part.name): part for part in parts}
        # Any other name means classes, one of which may well be called "train".
        if "train" in splits and "" not in splits and 1 < len(splits) == len(parts):
            return {name: splits[name] for name in _SPLITS if name in splits}
    return {}


def pick_split(path: Path, *preferred: str) -> Path:
    """The first of the `preferred` parts that `path` has, or else `path` itself."""
    splits = find_splits(path)
    return next((splits[name] for name in preferred if name in splits), path)


def _split_of(name: str) -> str:
    words = set(re.split(r"[-_. ]", name.lower()))
    return next((split for split, known in _SPLITS.items() if words & known), "")


def suggest_format(source: Source) -> ImageFormat:
    """The typical size of the images, capped; in colour if any of them is."""
    if source.format:
        return source.format
    shapes = []
    stride = source.counts.total() // 256 + 1
    for sample in islice(source.samples(), 0, None, stride):
        with suppress(Error):  # The conversion itself names unreadable images.
            shapes.append(natural_shape(sample.image))
    channels, heights, widths = np.array(shapes or [(1, 1, 1)]).T
    size = np.median([heights, widths], axis=1)
    height, width = np.ceil(size * min(1, DEFAULT_MAX_SIDE / size.max()) - 1e-6)
    return ImageFormat(int(channels.max()), int(height), int(width))
