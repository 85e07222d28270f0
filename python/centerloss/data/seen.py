"""What a run was trained on, and whether other data has the same classes.

A name such as "alice" means the same class everywhere. A number does not, because
every list counts from 0. So data carries a `numbering`: identifiers of the class list
that its numbers come from.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.data.batches import read_batches
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat
from centerloss.data.index import Hashes, hash_bytes
from centerloss.data.source import IN_MEMORY, PUBLISHED, Source
from centerloss.errors import Error
from centerloss.files import whole_file

SEEN = "seen.npz"
_UNLIKE = "unlike "
_SAMPLE = 1024  # Images that are read to find some that were trained on.


@dataclass(frozen=True)
class Seen:
    hashes: Hashes  # Of the training images' pixels; sorted.
    # The same, each mixed with its class's name. Format version 2 began without them.
    labelled: Hashes | None
    numbering: frozenset[str]

    @classmethod
    def of(
        cls, dataset: Dataset, earlier: "Seen | None" = None, same: bool = False
    ) -> "Seen":
        """With `earlier`, the images of the run that is being fine-tuned count too."""
        source = dataset.source()
        hashes = np.sort(dataset.hashes), np.sort(dataset.hashes ^ _name_hashes(source))
        own = cls(*hashes, source.numbering())
        return own.joined(earlier, same) if earlier else own

    def joined(self, other: "Seen", same: bool = False) -> "Seen":
        """With the images of `other`, and its numbering if the classes are `same`."""
        both = self.including(other.hashes)
        if not same:
            return both
        known = [v for v in (self.labelled, other.labelled) if v is not None]
        labelled = np.sort(np.hstack(known)) if known else None
        return Seen(both.hashes, labelled, self.numbering | other.numbering)

    def including(self, hashes: Hashes) -> "Seen":
        return replace(self, hashes=np.sort(np.hstack([self.hashes, hashes])))

    @classmethod
    def load(cls, path: Path, data_digest: str | None = None) -> "Seen":
        """`data_digest` is of the run's training set, which older files do not name."""
        try:
            with np.load(path) as stored:
                numbering = {*map(str, stored.get("numbering", ())), data_digest or ""}
                hashes = stored["hashes"], stored.get("labelled")
                return cls(*hashes, frozenset(numbering - {""}))
        except Exception as error:  # NumPy raises many kinds on a damaged file.
            raise Error(f"{path} is damaged: {error}") from error

    def save(self, path: Path) -> None:
        arrays: Any = {k: v for k, v in vars(self).items() if v is not None}
        with whole_file(path) as stage, stage.open("wb") as file:
            np.savez(file, **arrays | {"numbering": sorted(self.numbering)})

    def holds(self, hashes: Hashes) -> NDArray[np.bool_]:
        return _among(hashes, self.hashes)


def compare_classes(
    trained: Collection[str], seen: Seen | None, source: Source, format: ImageFormat
) -> bool | None:
    """Whether a `trained` class's name means that class in `source`; None if unknown.

    `seen` and `format` are the run's. An imported run has no `seen`.
    """
    shared = shared_numbers(trained, source.compact().classes)
    if not shared:
        return True
    same = compare_numberings(seen.numbering if seen else (), source.numbering())
    if same is None and seen and _shares_images(seen, source, shared, format):
        return True
    return same


def same_classes(
    trained: Collection[str],
    seen: Seen | None,
    source: Source,
    format: ImageFormat,
    said: bool | None = None,
) -> bool:
    """What the user `said`, or else `compare_classes`. It refuses if neither tells."""
    same = compare_classes(trained, seen, source, format) if said is None else said
    if same is None:
        raise unknown_classes(source.name, "the model")
    return same


def unknown_classes(first: str, second: str) -> Error:
    return Error(
        f"{first} and {second} both number their classes, and nothing shows that equal "
        "numbers are the same class. Pass --same-classes if they are, or --new-classes "
        "if they are not"
    )


def shared_numbers(ours: Iterable[str], theirs: Iterable[str]) -> list[str]:
    return list(filter(re.compile(r"-?\d+").fullmatch, set(ours).intersection(theirs)))


def compare_numberings(ours: Collection[str], theirs: Collection[str]) -> bool | None:
    """Whether the records alone say that their numbers mean what ours do."""
    if not set(inherited(ours, True)).isdisjoint(theirs):
        return True
    if not set(inherited(ours, False)).isdisjoint(theirs):
        return False
    if IN_MEMORY in theirs:
        return True
    # Anyone may name their files as Market-1501 does, so equal layouts prove nothing.
    first, second = ({n for n in v if n.startswith(PUBLISHED)} for v in (ours, theirs))
    return False if first and second and first.isdisjoint(second) else None


def inherited(numbering: Iterable[str], same: bool) -> list[str]:
    """What data records once it is said to have these classes, or other ones."""
    own = (n for n in numbering if not n.startswith((IN_MEMORY, PUBLISHED, _UNLIKE)))
    return [name if same else _UNLIKE + name for name in own]


def _shares_images(
    seen: Seen, source: Source, names: list[str], format: ImageFormat
) -> bool:
    """Whether training images are among these classes', under their trained numbers."""
    rows = np.flatnonzero(source.labels_in(names) >= 0)
    sample = source.select(rows[:: len(rows) // _SAMPLE + 1])
    batches = list(read_batches(sample, format, skip_unreadable=True))
    hashes = np.hstack([batch.hashes for batch in batches])
    classes = _name_hashes(sample)[np.hstack([batch.rows for batch in batches])]
    agree = trained = seen.holds(hashes)
    if seen.labelled is not None:
        agree = _among(hashes ^ classes, seen.labelled)
    # One blank picture may be in any two sets, and a few labels may have been mended.
    enough = len(set(classes[agree])) >= min(len(names), 2)
    return enough and bool(agree.sum() >= 0.9 * trained.sum())


def _name_hashes(source: Source) -> Hashes:
    """A hash of each record's class name."""
    names = [hash_bytes(ascii(name).encode()) for name in [*source.classes, None]]
    return np.array(names, np.uint64)[np.maximum(source.labels, -1)]


def _among(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    places = np.searchsorted(ordered, hashes).clip(max=len(ordered) - 1)
    found: NDArray[np.bool_] = ordered[places] == hashes
    return found
