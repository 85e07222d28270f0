"""What a run was trained on, in little space: which images, and which classes.

Class names such as "alice" mean the same in any set. Numbers do not: every list
counts its own classes from 0. So a few numbered classes are sketched, by the folder
that their images lay in and by their mean thumbnail, to tell later whether another
set's numbers stand for the same classes.
"""

import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from centerloss.data.batches import read_batches
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat, Pixels
from centerloss.data.index import Hashes
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.files import whole_file

_CLASSES, _IMAGES = 128, 8  # Sketched, and read of each.
_CELLS = 8  # Along a thumbnail's side.


class _Sketches(NamedTuple):
    """A row for each class."""

    names: NDArray[np.str_]
    folders: NDArray[np.str_]
    counts: NDArray[np.int64]
    means: NDArray[np.float32]
    scatter: NDArray[np.float32]  # The sum of squared distances from the mean.

    def of(self, names: NDArray[np.str_]) -> "_Sketches":
        rows = np.flatnonzero(np.isin(self.names, names))
        rows = rows[np.argsort(self.names[rows])]
        return _Sketches._make(column[rows] for column in self)


@dataclass(frozen=True)
class Seen:
    hashes: Hashes  # Sorted.
    sketches: _Sketches

    @classmethod
    def of(cls, dataset: Dataset, earlier: "Seen | None" = None) -> "Seen":
        """With `earlier`, the images of the run that is being fine-tuned count too."""
        source = dataset.source()
        hashes = np.concatenate(
            [dataset.hashes, *([earlier.hashes] if earlier else [])]
        )
        numbered = list(islice(filter(str.isdecimal, source.classes), _CLASSES))
        return cls(np.sort(hashes), _sketch(source, dataset.format, numbered))

    @classmethod
    def load(cls, path: Path) -> "Seen":
        try:
            with np.load(path) as stored:
                sketches = _Sketches._make(stored[key] for key in _Sketches._fields)
                return cls(stored["hashes"], sketches)
        except Exception as error:  # NumPy raises many kinds on a damaged file.
            raise Error(f"{path} is damaged: {error}") from error

    def save(self, path: Path) -> None:
        with whole_file(path) as stage, stage.open("wb") as file:
            np.savez(file, hashes=self.hashes, **self.sketches._asdict())

    def holds(self, hashes: Hashes) -> NDArray[np.bool_]:
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        found: NDArray[np.bool_] = self.hashes[places] == hashes
        return found

    def unrelated(self, source: Source, format: ImageFormat) -> str:
        """Why the numbered classes of `source` are not the trained ones, or ""."""
        theirs = _sketch(source, format, self.sketches.names.tolist())
        ours, theirs = self.sketches.of(theirs.names), theirs.of(theirs.names)
        if len(ours.names) < 2:
            return ""
        alike = _look_alike(ours, theirs)
        start = f"{source.name} numbers its classes as the training set does, but"
        if _has_own_folders(ours) and _has_own_folders(theirs):
            equal = ours.folders == theirs.folders
            if equal.mean() < 0.5 and not alike:
                row = equal.argmin()
                return (
                    f"{start} its class {ours.names[row]} lies in the folder "
                    f"'{theirs.folders[row]}', and the trained one in "
                    f"'{ours.folders[row]}'"
                )
            # Folders such as "s1" are only another numbering, and prove nothing.
            if not all(any(map(str.isdigit, name)) for name in ours.folders):
                return ""
        if alike is False:
            return f"{start} those of the same number look no more alike than others"
        return ""


def _sketch(source: Source, format: ImageFormat, names: list[str]) -> _Sketches:
    labels = source.labels_in(names)
    rows = np.flatnonzero(labels >= 0)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1)
    chosen = np.concatenate([g[:: len(g) // (_IMAGES + 1) + 1] for g in groups])
    sample, labels = source.select(chosen), labels[np.sort(chosen)]
    found: dict[int, list[tuple[str, NDArray[Any]]]] = {}
    for batch in read_batches(sample, format, skip_unreadable=True) if names else ():
        for row, small in zip(batch.rows, _thumbnails(batch.pixels), strict=True):
            folder = os.path.basename(os.path.dirname(sample.origin(int(row))))
            found.setdefault(int(labels[row]), []).append((folder, small))
    folders = [{folder for folder, _ in members} for members in found.values()]
    stacks = [np.array([small for _, small in members]) for members in found.values()]
    return _Sketches(
        np.array([names[label] for label in found], str),
        np.array([some.pop() if len(some) == 1 else "" for some in folders], str),
        np.array(list(map(len, stacks)), np.int64),
        np.array([stack.mean(axis=0) for stack in stacks], np.float32),
        np.array(
            [stack.var(axis=0).sum() * len(stack) for stack in stacks], np.float32
        ),
    )


def _thumbnails(pixels: Pixels) -> NDArray[np.float32]:
    small = pixels[:, : 3 * _CELLS**2].astype(np.float32)  # A vector's first values.
    for axis in (2, 3):
        length = small.shape[axis]
        edges = np.unique(np.arange(_CELLS) * length // _CELLS)
        small = np.add.reduceat(small, edges, axis) * (len(edges) / length)
    return small.reshape(len(small), np.prod(small.shape[1:]))


def _has_own_folders(sketches: _Sketches) -> bool:
    """Whether each class has a folder, which is not just named by its number."""
    folders, names = sketches.folders.tolist(), sketches.names.tolist()
    numbers = [
        f.lstrip("0") == n.lstrip("0") for f, n in zip(folders, names, strict=True)
    ]
    return len(set(folders) - {""}) == len(folders) and not all(numbers)


def _look_alike(ours: _Sketches, theirs: _Sketches) -> bool | None:
    """Whether classes of one number have one mean. None if the images cannot tell.

    Two samples of one class differ by the noise of their means. Two classes differ
    by that and by a gap. The question is which of these the equal numbers show.
    """
    classes = len(ours.names)
    freedom = int((ours.counts + theirs.counts - 2).sum())
    if not freedom:
        return None
    variance = float((ours.scatter + theirs.scatter).sum()) / freedom
    noise = variance * np.mean(1 / ours.counts + 1 / theirs.counts) * (1 - 1 / classes)
    # Taking out each set's own mean forgives another light or camera.
    a, b = (sketches.means - sketches.means.mean(axis=0) for sketches in (ours, theirs))
    same = np.square(a - b).sum(axis=1)
    gap = (np.square(a).sum() + np.square(b).sum()) / classes - noise
    # The limits were set on ORL, Omniglot and HWDB, with 2 to 40 classes.
    if gap <= 1.5 * noise / np.sqrt(classes):
        return None
    share = (same.mean() - noise) / gap
    return True if share < 0.25 else False if share > 0.6 else None
