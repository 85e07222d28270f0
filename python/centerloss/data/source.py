"""Records with their labels, whatever they are stored in."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from centerloss.data.images import AnyImage, ImageFormat
from centerloss.errors import Error

Rows = NDArray[np.int64]
Labels = NDArray[np.int32]
Names = Iterable[str | int] | NDArray[Any]

# Labels of records that have no class. Re-ID scoring ignores junk, and takes a
# distractor for a wrong answer.
UNLABELLED, JUNK, DISTRACTOR = -1, -2, -3
NO_CAMERA = -1
WHOLE = "all"  # The only part of data that is not divided.
PARTS = ("train", "val", "test", "query", "gallery")
# In a numbering: labels that a Python caller passed, and a published set's file names.
IN_MEMORY, PUBLISHED = "in memory", "named as in "
_DIGITS = re.compile(r"([0-9]{1,30})")


@dataclass(frozen=True, eq=False)
class Source:
    """An index held in arrays, and images that are read on demand, by row."""

    name: str
    classes: list[str]
    labels: Labels
    origin: Callable[[int], str]
    read: Callable[[Rows], Iterator[AnyImage]]  # The rows must ascend.
    cameras: Labels
    is_file: NDArray[np.bool_]  # Whether each is read from an image file of its own.
    skipped: Counter[str] = field(default_factory=Counter)  # By reason.
    format: ImageFormat | None = None  # Where the kind of source suggests one.
    prepared: bool = False  # Whether `convert` has brought it to that format.
    # What identifies the list that its numbered classes come from; see seen.py.
    numbering: Callable[[], frozenset[str]] = frozenset

    @classmethod
    def of(
        cls,
        name: object,
        names: Names,
        origin: Callable[[int], str],
        read: Callable[[Rows], Iterator[AnyImage]],
        cameras: ArrayLike | None = None,
        files: ArrayLike = False,
        **rest: Any,
    ) -> "Source":
        """Make one from each record's class name, or mark such as UNLABELLED.

        An array of numbers names the classes by those numbers.
        """
        classes, labels = _number(names)
        if cameras is None:
            cameras = np.full(len(labels), NO_CAMERA)
        index = np.asarray(cameras, np.int32), np.full(len(labels), files, bool)
        return cls(str(name), classes, labels, origin, read, *index, **rest)

    @classmethod
    def of_images(
        cls, images: Sequence[AnyImage], name: str = "image", first: int = 0
    ) -> "Source":
        """Files are known by their paths, and other images by `name` and a number."""

        def origin(row: int) -> str:
            image = images[row]
            return image if isinstance(image, str) else f"{name}#{first + row}"

        return cls.of(
            name,
            [UNLABELLED] * len(images),
            origin,
            lambda rows: (images[row] for row in rows),
            files=[isinstance(image, str) for image in images],
        )

    def __len__(self) -> int:
        return len(self.labels)

    def labelled(self, names: Names, cameras: ArrayLike | None = None) -> "Source":
        classes, labels = _number(names)
        known = self.cameras if cameras is None else np.asarray(cameras, np.int32)
        return replace(self, classes=classes, labels=labels, cameras=known)

    def numbered_as(self, numbering: Callable[[], Iterable[str]]) -> "Source":
        """With more identifiers, which are made only if someone asks for them."""
        return replace(self, numbering=lambda: self.numbering().union(numbering()))

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.bincount(self.labels[self.labels >= 0], minlength=len(self.classes))

    def title(self, row: int) -> str:
        """Its file or, for a record that has none, its class."""
        if self.is_file[row]:
            return self.origin(row)
        return self.classes[self.labels[row]] if self.labels[row] >= 0 else ""

    def labels_in(self, classes: Sequence[str]) -> Labels:
        """Each record's place in another list of classes, by name; -1 if none."""
        if classes == self.classes:
            return np.maximum(self.labels, UNLABELLED)
        return np.maximum(self.with_classes(classes).labels, UNLABELLED)

    def with_classes(self, classes: Sequence[str]) -> "Source":
        """Labelled by another list of classes. What that lacks is UNLABELLED."""
        places = {name: place for place, name in enumerate(classes)}
        table = [places.get(name, UNLABELLED) for name in self.classes]
        return self._relabelled(list(classes), table)

    def compact(self) -> "Source":
        """Without the classes that have no record."""
        used = self.sizes > 0
        if used.all():
            return self
        classes = [self.classes[label] for label in np.flatnonzero(used).tolist()]
        return self._relabelled(classes, np.cumsum(used) - 1)

    def _relabelled(self, classes: list[str], table: ArrayLike) -> "Source":
        # The marks are negative, so they index the end of the table.
        whole = np.append(table, [DISTRACTOR, JUNK, UNLABELLED]).astype(np.int32)
        return replace(self, classes=classes, labels=whole[self.labels])

    def select(self, which: ArrayLike, reason: str = "") -> "Source":
        """The records of a mask or of some rows, in this source's order.

        With a `reason`, the rest count as skipped.
        """
        mask = np.zeros(len(self), bool)
        mask[np.asarray(which) if np.size(which) else []] = True
        rows = np.flatnonzero(mask)
        if len(rows) == len(self):
            return self
        dropped = Counter({reason: len(self) - len(rows)} if reason else {})
        return replace(self.take(rows), skipped=self.skipped + dropped)

    def take(self, rows: Rows) -> "Source":
        return replace(
            self,
            labels=self.labels[rows],
            origin=lambda row: self.origin(int(rows[row])),
            read=lambda some: self.read(rows[some]),
            cameras=self.cameras[rows],
            is_file=self.is_file[rows],
        )

    def hold_out(
        self, share: float, by: str = "images", seed: int = 0
    ) -> tuple["Source", "Source"]:
        """Split off a share of each class's "images", or of the "classes"."""
        if not 0 < share < 1:
            raise Error(f"the share to hold out is {share}; it must be between 0 and 1")
        if by not in ("images", "classes"):
            raise Error(f"hold out 'images' or 'classes', not {by!r}")
        whole = self.select(self.labels >= 0, "images with no class").compact()
        sizes, random = whole.sizes, np.random.default_rng(seed)
        new = random.permutation(len(sizes)) < round(share * len(sizes))
        if by == "classes":
            held = new[whole.labels]
        else:
            taken = np.minimum(np.round(share * sizes), sizes - 1)
            marks = [
                random.permutation(n) < k for n, k in zip(sizes, taken, strict=True)
            ]
            held = np.empty(len(whole), bool)
            held[np.argsort(whole.labels, kind="stable")] = np.concatenate(marks)
        if held.all() or not held.any():
            raise Error(f"there are too few {by} to hold out a share of {share}")
        kept, rest = (whole.select(side).compact() for side in (~held, held))
        return kept, replace(rest, skipped=Counter())


class Parts(Mapping[str, Source]):
    """The parts of some data, each opened when it is first asked for."""

    def __init__(
        self, name: object, openers: Mapping[str, Callable[[], Source]]
    ) -> None:
        self.name = str(name)
        self._openers = {k: openers[k] for k in (WHOLE, *PARTS) if k in openers}
        self._opened: dict[str, Source] = {}

    @classmethod
    def whole(cls, source: Source) -> "Parts":
        return cls(source.name, {WHOLE: lambda: source})

    def changed(self, change: Callable[[str, Source], Source]) -> "Parts":
        def open_part(part: str) -> Source:
            return change(part, self[part])

        return Parts(self.name, {part: partial(open_part, part) for part in self})

    def __getitem__(self, part: str) -> Source:
        if part not in self._opened:
            self._opened[part] = self._openers[part]()
        return self._opened[part]

    def __contains__(self, part: object) -> bool:
        return part in self._openers

    def __iter__(self) -> Iterator[str]:
        return iter(self._openers)

    def __len__(self) -> int:
        return len(self._openers)

    def choose(self, *preferred: str) -> str:
        """The first of the `preferred` parts that there is, or the only one."""
        for part in (*preferred, *(self if len(self) == 1 else ())):
            if part in self:
                return part
        raise Error(f"{self.name} has several parts ({', '.join(self)}); name one")

    def pick(self, *preferred: str) -> Source:
        return self[self.choose(*preferred)]


def merge(sources: Sequence[Source]) -> Source:
    """One after another. Classes of the same name become one."""
    if len(sources) == 1:
        return sources[0]
    starts = np.cumsum([0, *map(len, sources)])

    def origin(row: int) -> str:
        which = int(np.searchsorted(starts, row, "right")) - 1
        return sources[which].origin(row - int(starts[which]))

    def read(rows: Rows) -> Iterator[AnyImage]:
        shares = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        for source, start, share in zip(sources, starts, shares, strict=False):
            if len(share):
                yield from source.read(share - start)

    classes = sorted({n for s in sources for n in s.classes}, key=natural_order)
    places = {name: place for place, name in enumerate(classes)}
    parts = [s._relabelled(classes, [places[n] for n in s.classes]) for s in sources]
    formats = {source.format for source in sources}
    return Source(
        f"{sources[0].name} and {len(sources) - 1:,} more",
        classes,
        np.concatenate([part.labels for part in parts]),
        origin,
        read,
        np.concatenate([source.cameras for source in sources]),
        np.concatenate([source.is_file for source in sources]),
        sum((source.skipped for source in sources), Counter()),
        formats.pop() if len(formats) == 1 else None,
        numbering=lambda: frozenset[str]().union(*(s.numbering() for s in sources)),
    )


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts "s2" before "s10"."""
    parts: list[Any] = _DIGITS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def _number(names: Names) -> tuple[list[str], Labels]:
    if isinstance(names, np.ndarray):
        values, labels = np.unique(names, return_inverse=True)
        return list(map(str, values.tolist())), labels.astype(np.int32)
    met: dict[Any, int] = {}
    first = np.fromiter((met.setdefault(name, len(met)) for name in names), np.int32)
    classes = sorted((name for name in met if isinstance(name, str)), key=natural_order)
    places = {name: place for place, name in enumerate(classes)}
    return classes, np.array([places.get(name, name) for name in met], np.int32)[first]
