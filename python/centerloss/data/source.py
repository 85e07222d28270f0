"""A stream of labelled images, whatever they are stored in."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from centerloss.data.images import AnyImage, ImageFormat
from centerloss.errors import Error


class Sample(NamedTuple):
    label: str
    image: AnyImage


@dataclass(frozen=True)
class Source:
    """Knows its classes and their sizes, and reads its samples anew on each pass."""

    counts: Counter[str]
    samples: Callable[[], Iterator[Sample]]
    skipped: Counter[str] = field(default_factory=Counter)  # By reason.
    format: ImageFormat | None = None  # Where the kind of source suggests one.

    @property
    def classes(self) -> list[str]:
        return sorted(self.counts, key=natural_order)

    def only(self, classes: Collection[str], reason: str = "") -> "Source":
        """The samples of `classes`. With a `reason`, the rest count as skipped."""
        counts = Counter({k: n for k, n in self.counts.items() if k in classes})
        dropped = self.counts.total() - counts.total() if reason else 0
        return replace(
            self,
            counts=counts,
            samples=lambda: (s for s in self.samples() if s.label in counts),
            skipped=self.skipped + Counter({reason: dropped}),
        )

    def hold_out(self, share: float, by: str, seed: int) -> tuple["Source", "Source"]:
        """Split off a share of each class's "images", or of the "classes"."""
        if not 0 < share < 1:
            raise Error(f"the share to hold out is {share}; it must be between 0 and 1")
        if by not in ("images", "classes"):
            raise Error(f"hold out 'images' or 'classes', not {by!r}")
        random = np.random.default_rng(seed)
        held = {}
        new = random.permutation(len(self.counts)) < round(share * len(self.counts))
        for name, is_new in zip(self.classes, new, strict=True):
            size = self.counts[name]
            if by == "classes":
                held[name] = np.full(size, is_new)
            else:
                taken = min(round(share * size), size - 1)
                held[name] = random.permutation(size) < taken

        def part(side: bool) -> Source:
            def samples() -> Iterator[Sample]:
                marks = {name: iter(mask) for name, mask in held.items()}
                return (s for s in self.samples() if next(marks[s.label]) == side)

            sizes = Counter({k: int((mask == side).sum()) for k, mask in held.items()})
            if not sizes.total():
                raise Error(f"there are too few {by} to hold out a share of {share}")
            return Source(+sizes, samples, format=self.format)

        return replace(part(False), skipped=self.skipped), part(True)


def merge(sources: Sequence[Source]) -> Source:
    formats = {source.format for source in sources}
    return Source(
        sum((source.counts for source in sources), Counter()),
        lambda: chain.from_iterable(source.samples() for source in sources),
        sum((source.skipped for source in sources), Counter()),
        formats.pop() if len(formats) == 1 else None,
    )


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts "s2" before "s10"."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name
