"""What a figure was computed on, and how much of that the model was trained on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from centerloss.data import index
from centerloss.data.seen import same_classes
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.inference.embedded import Embedded
from centerloss.inference.model import Model
from centerloss.metrics.arrays import Labels, Mask


class Exposure:
    """`said` is the user's word on whether a trained class's name means that class.

    Without it, numbered classes that are not known to be the same are refused.
    """

    def __init__(self, model: Model, source: Source, said: bool | None = None) -> None:
        self._classes, self._known = model.classes, model.provenance
        known, format = self._known, model.run.format
        self.by_name = same_classes(known.classes, known.seen, source, format, said)

    def labels(self, source: Source) -> Labels:
        """Each record's row in the model's tables, or -1."""
        return source.labels_in(self._classes if self.by_name else [])

    def named(self, source: Source) -> Mask:
        """The records with the name of a class that was trained on."""
        return source.labels_in(list(self._known.classes) if self.by_name else []) >= 0

    def trained(self, found: Embedded) -> "Trained":
        labels, seen = found.source.labels, self._known.seen
        images = seen.holds(found.hashes) if seen else np.zeros(len(found), bool)
        # A class with a training image in it was trained on, whatever it is called.
        renamed = np.isin(labels, labels[images & (labels >= 0)])
        classes = images | renamed | self.named(found.source)
        return Trained(images, classes, labels, self._known.complete)


@dataclass(frozen=True)
class Trained:
    """For each record: whether its image, and its class, is known to be trained on."""

    images: Mask
    classes: Mask
    labels: Labels
    complete: bool  # Whether all that the model was trained on is known.

    def verdict(self, among: Mask, by_class: bool = True) -> dict[str, Any]:
        """`held_out` and `trained_on` for some records. None stands for unknown."""
        images = int((self.images & among).sum())
        classes = len(np.unique(self.labels[among & self.classes & (self.labels >= 0)]))
        named = bool((self.labels[among] >= 0).all())
        clean = not images and not (by_class and classes)
        return {
            "held_out": clean and (True if self.complete and named else None),
            "trained_on": {
                "images": images if self.complete or images else None,
                "classes": classes if (self.complete and named) or classes else None,
            },
        }


def computed_on(model: Model, *parts: Embedded) -> dict[str, Any]:
    digests = (index.digest(p.source.classes, p.source.labels, p.hashes) for p in parts)
    return {
        "data": " against ".join(part.source.name for part in parts),
        "data_digest": "-".join(digest[:16] for digest in digests),
        "weights": str(model.weights),
        "weights_digest": model.digest,
        "precision": model.precision,
    }


def same_names(new_classes: bool, same_classes: bool) -> bool | None:
    """What the user has said about the names of the classes, if anything."""
    if new_classes and same_classes:
        raise Error("give --new-classes or --same-classes, not both")
    return same_classes if new_classes or same_classes else None
