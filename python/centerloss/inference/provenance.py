"""What a model's weights were fitted to. It follows the weights, not the folder."""

import filecmp
from dataclasses import dataclass, replace
from pathlib import Path

from centerloss.data.index import Hashes
from centerloss.data.seen import SEEN, Seen
from centerloss.run import Run


@dataclass(frozen=True)
class Provenance:
    seen: Seen | None  # The images that are known of.
    classes: set[str]
    complete: bool  # Whether there were no others. Only then is anything held out.

    @classmethod
    def of_run(cls, run: Run) -> "Provenance":
        seen = run.seen()
        return cls(seen, run.trained_classes, run.history_known and seen is not None)

    @classmethod
    def of_weights(cls, run: Run, weights: Path) -> "Provenance":
        """For the file `weights`, used with the net and preparation of `run`."""
        if owner := Run.owning(weights):
            theirs = cls.of_run(owner)
            # Images are known by their pixels as they were prepared.
            return theirs if owner.format == run.format else theirs.with_images(None)
        own = [file for file in (run.model, run.best_model) if file.is_file()]
        copied = weights.is_file() and any(filecmp.cmp(weights, f, False) for f in own)
        return cls.of_run(run) if copied else cls.of_run(run).with_images(None)

    def with_images(self, hashes: Hashes | None) -> "Provenance":
        """After fitting to those images too, or with None, to unknown ones."""
        if hashes is None or self.seen is None:
            return replace(self, complete=False)
        return replace(self, seen=self.seen.including(hashes))

    def add_to(self, run: Run) -> None:
        """Record it in `run`, which is about to take these weights."""
        before = Provenance.of_run(run)
        theirs, ours = before.seen, self.seen
        if ours and not (theirs and theirs.holds(ours.hashes).all()):
            (theirs.joined(ours) if theirs else ours).save(run.path / SEEN)
            run.folder.record(run.path / SEEN)
        changed = replace(
            run,
            earlier_classes=sorted((before.classes | self.classes) - set(run.classes)),
            history_known=run.history_known and self.complete,
        )
        if changed != run:
            changed.save()
