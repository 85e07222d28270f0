"""What a figure was computed on, and how much of that the model was trained on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from centerloss.data import index
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.inference.embedded import Embedded
from centerloss.inference.model import Model
from centerloss.metrics.arrays import Labels, Mask
from centerloss.report import log


class Exposure:
    """`same_names` says whether a trained class's name means that class here.

    By default it does, unless the names are numbers from an unrelated list.
    """

    def __init__(
        self, model: Model, source: Source, same_names: bool | None = None
    ) -> None:
        self._run, self._seen = model.run, model.run.seen()
        self.unrelated = ""
        if same_names is None and self._seen:
            self.unrelated = self._seen.unrelated(source, self._run.format)
            if self.unrelated:
                log.warning(
                    "%s. They count as new classes; --same-classes overrules that",
                    self.unrelated,
                )
        self._by_name = not self.unrelated if same_names is None else same_names

    def labels(self, source: Source) -> Labels:
        """Each record's row in the model's tables, or -1."""
        return source.labels_in(self._run.classes if self._by_name else [])

    def named(self, source: Source) -> Mask:
        """The records with the name of a class that was trained on."""
        names = list(self._run.trained_classes) if self._by_name else []
        return source.labels_in(names) >= 0

    def trained(self, found: Embedded) -> "Trained":
        labels = found.source.labels
        images = np.zeros(len(found), bool)
        if self._seen:
            images = self._seen.holds(found.hashes)
        # A class with a training image in it was trained on, whatever it is called.
        renamed = np.isin(labels, labels[images & (labels >= 0)])
        classes = images | renamed | self.named(found.source)
        return Trained(images, classes, labels, self._seen is not None)


@dataclass(frozen=True)
class Trained:
    """For each record: whether its image, and whether its class, was trained on."""

    images: Mask
    classes: Mask
    labels: Labels
    recorded: bool  # Imported and version 1 runs do not list their training images.

    def count(self, among: Mask) -> dict[str, int | None]:
        classes = np.unique(self.labels[among & self.classes & (self.labels >= 0)])
        images = int((self.images & among).sum()) if self.recorded else None
        return {"images": images, "classes": len(classes)}


def computed_on(model: Model, *parts: Embedded) -> dict[str, Any]:
    digests = (index.digest(p.source.classes, p.source.labels, p.hashes) for p in parts)
    return {
        "data": " against ".join(part.source.name for part in parts),
        "data_digest": "-".join(digest[:16] for digest in digests),
        "weights": str(model.weights),
        "weights_digest": model.digest,
    }


def same_names(new_classes: bool, same_classes: bool) -> bool | None:
    """What the user has said about the names of the classes, if anything."""
    if new_classes and same_classes:
        raise Error("give --new-classes or --same-classes, not both")
    return same_classes if new_classes or same_classes else None
