"""The sections of an evaluation, and which images each of them may count.

What was trained on is left out. Only if too little else is there is it scored, and
the section then says that it is not held out.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.data.pairs import Pairs
from centerloss.data.source import JUNK, Source
from centerloss.errors import Error
from centerloss.evaluation import closed_set, open_set
from centerloss.evaluation.exposure import Exposure, computed_on
from centerloss.evaluation.section import Section
from centerloss.inference.digests import digest_arrays
from centerloss.inference.embedded import Embedded
from centerloss.inference.model import Model
from centerloss.metrics.arrays import SIMILARITY, Labels, Mask
from centerloss.report import log

_TRAINED_IMAGES = "training images"
_TRAINED_CLASSES = "images of trained classes"


@dataclass
class Scores:
    """Sections under "trained", "new", "retrieval" or "pairs"."""

    sections: dict[str, Section]
    left_out: list[tuple[Source, Labels, str]]  # Rows of a source, and why.

    @property
    def metrics(self) -> dict[str, dict[str, Any]]:
        return {kind: section.metrics for kind, section in self.sections.items()}

    @property
    def clouds(self) -> dict[str, Any]:
        return {kind: s.cloud for kind, s in self.sections.items() if s.cloud}


@dataclass
class Scorer:
    """For one evaluation."""

    model: Model
    fars: Sequence[float]
    same_names: bool | None = None
    include_trained: bool = False
    threshold: float | None = None
    _left_out: list[tuple[Source, Labels, str]] = field(default_factory=list)
    _sections: dict[str, Section] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._rates = open_set.Rates(self.fars, self.threshold, self.model.calibration)

    def classes(self, source: Source) -> Scores:
        model, exposure = self.model, Exposure(self.model, source, self.same_names)
        blobs = [table.input for table in model.run.tables.values()]
        found = self._embed(source, source.labels >= 0, blobs)
        origin, trained = computed_on(model, found), exposure.trained(found)
        labels, own = exposure.labels(found.source), found.source.labels
        known = (labels >= 0) & bool(model.tables)

        def has_pairs(rows: Mask) -> bool:
            return open_set.has_pairs(own[rows])

        if has_pairs(~known):
            rows = self._held_out(found, ~known, trained.classes, has_pairs)
            section = open_set.new(found.select(rows), self._rates)
            self._add("new", section, origin, trained.verdict(rows))
            if not exposure.by_name:
                named = own[rows & (found.source.labels_in(model.classes) >= 0)]
                section.metrics["classes_with_trained_names"] = len(np.unique(named))
        elif not known.any():
            raise Error(
                f"{found.source.classes[own[0]]!r} is new to the model, and scoring "
                "new classes takes two or more, one of them with two images"
            )
        else:
            self._leave(found.source, ~known, "images of too few new classes to score")
        if known.any():
            rows = self._held_out(found, known, trained.images, np.any, _TRAINED_IMAGES)
            new = ~known & ~trained.classes
            strangers = found.select(new) if new.any() else None
            section = closed_set.trained(
                model, found.select(rows), labels[rows], strangers
            )
            self._add("trained", section, origin, trained.verdict(rows, by_class=False))
        return self._scores(source)

    def retrieval(self, query: Source, gallery: Source) -> Scores:
        model, exposure = self.model, Exposure(self.model, query, self.same_names)
        queries = self._embed(query, query.labels >= 0)
        images = self._embed(gallery, gallery.labels != JUNK, reason="junk images")
        trained, origin = exposure.trained(queries), computed_on(model, queries, images)
        # A training image in the gallery gives its class away too.
        names = images.source.select(exposure.trained(images).classes).compact().classes
        trained.classes[queries.source.labels_in(names) >= 0] = True
        rows = np.ones(len(queries), bool)
        rows = self._held_out(queries, rows, trained.classes, np.any)
        section = open_set.retrieval(queries.select(rows), images)
        self._add("retrieval", section, origin, trained.verdict(rows))
        return self._scores(query, gallery)

    def pairs(self, pairs: Pairs, listing: Path) -> Scores:
        model, source = self.model, pairs.source
        exposure = Exposure(model, source, self.same_names)
        found = self._embed(source, np.ones(len(source), bool))
        trained, place = exposure.trained(found), np.full(len(source), -1)
        place[found.rows] = np.arange(len(found))
        ends = place[pairs.rows]
        readable = ends.min(axis=1) >= 0

        def scorable(kept: Mask) -> bool:
            return all(len(np.unique(v[kept])) > 1 for v in (pairs.same, pairs.folds))

        if not scorable(readable):
            raise Error(f"{listing} needs both kinds of pair, in two folds or more")
        exposed = trained.classes[ends].any(axis=1)
        kept = self._choose(readable, exposed, scorable)
        used = np.isin(np.arange(len(found)), ends[kept])
        self._leave(found.source, ~used & trained.classes, _TRAINED_CLASSES)
        listed = ends[kept], pairs.same[kept], pairs.folds[kept]
        section = open_set.pairs(found, *listed, self._rates)
        section.metrics["pairs_left_out"] = int((~kept).sum())
        origin = computed_on(model, found) | {
            "pairs": str(listing),
            "pairs_digest": digest_arrays([pairs.rows, pairs.same, pairs.folds]),
        }
        self._add("pairs", section, origin, trained.verdict(used))
        return self._scores(source)

    def _embed(
        self,
        source: Source,
        wanted: Mask,
        blobs: Sequence[str] = (),
        reason: str = "images with no class",
    ) -> Embedded:
        if not wanted.any():
            raise Error(f"{source.name} has no image with a class")
        self._leave(source, ~wanted, reason)
        source = source.select(wanted)
        found = self.model.embedded(source, blobs)
        unread = np.ones(len(source), bool)
        unread[found.rows] = False
        self._leave(source, unread, "unreadable images")
        return found

    def _choose(self, rows: Mask, exposed: Mask, enough: Callable[[Mask], Any]) -> Mask:
        clean = rows & ~exposed
        return clean if enough(clean) and not self.include_trained else rows

    def _held_out(
        self,
        found: Embedded,
        rows: Mask,
        exposed: Mask,
        enough: Callable[[Mask], Any],
        reason: str = _TRAINED_CLASSES,
    ) -> Mask:
        kept = self._choose(rows, exposed, enough)
        self._leave(found.source, rows & ~kept, reason)
        return kept

    def _leave(self, source: Source, rows: Mask, reason: str) -> None:
        if rows.any():
            self._left_out.append((source, np.flatnonzero(rows), reason))

    def _add(
        self,
        kind: str,
        section: Section,
        origin: dict[str, Any],
        verdict: dict[str, Any],
    ) -> None:
        origin = origin | section.metrics.pop("computed_on", {})
        section.metrics.update(similarity=SIMILARITY, computed_on=origin, **verdict)
        if verdict["held_out"] is False:
            log.warning(
                "the '%s' figures on %s are not held out: they include what the model "
                "was trained on",
                *(kind, origin["data"]),
            )
        self._sections[kind] = section

    def _scores(self, *sources: Source) -> Scores:
        counts = sum((source.skipped for source in sources), Counter[str]())
        for _, rows, reason in self._left_out:
            counts[reason] += len(rows)
        for section in self._sections.values():
            section.metrics["left_out"] = dict(counts)
        return Scores(self._sections, self._left_out)
