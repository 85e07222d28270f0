"""`evaluate_features`: the figures of `evaluate`, for features from anywhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from centerloss.data.index import hash_pixels
from centerloss.data.readers.arrays import of_array
from centerloss.errors import Error
from centerloss.evaluation import open_set
from centerloss.inference.embedded import Embedded
from centerloss.metrics.arrays import SIMILARITY, as_features
from centerloss.metrics.verification import FARS


def evaluate_features(
    features: ArrayLike,
    labels: ArrayLike,
    cameras: ArrayLike | None = None,
    *,
    gallery: Sequence[ArrayLike] | None = None,
    fars: Sequence[float] = FARS,
    threshold: float | None = None,
) -> dict[str, dict[str, Any]]:
    """Score a row of `features` for each image, by cosine similarity.

    Each row is compared with all the others, under "new". With `gallery`, which is
    (features, labels) or (features, labels, cameras), the rows are its queries, under
    "retrieval". With `cameras` alone they are their own gallery.
    """
    rates = open_set.Rates(fars, threshold)
    queries = _embedded("the features", features, labels, cameras)
    if gallery is None and cameras is None:
        if not open_set.has_pairs(queries.source.labels):
            raise Error("scoring takes two classes or more, one of them with two rows")
        kind, section = "new", open_set.new(queries, rates)
    else:
        images = queries
        if gallery is not None:
            if not isinstance(gallery, tuple | list) or len(gallery) not in (2, 3):
                raise Error(
                    "the gallery must be (features, labels) or (features, labels, "
                    "cameras)"
                )
            images = _embedded("the gallery's features", *gallery)
            if (len(gallery) == 3 and gallery[2] is not None) != (cameras is not None):
                raise Error(
                    "give cameras for both the queries and the gallery, or none"
                )
        widths = [part.features.shape[1] for part in (queries, images)]
        if widths[0] != widths[1]:
            raise Error(
                f"the queries are {widths[0]} wide, and the gallery {widths[1]}"
            )
        if cameras is not None and "-1" in images.source.classes:
            raise Error(
                "the label -1 marks junk in some re-ID sets and distractors in others; "
                "leave junk out, and give distractors a label that no query has"
            )
        kind, section = "retrieval", open_set.retrieval(queries, images)
    return {kind: section.metrics | {"similarity": SIMILARITY, "held_out": None}}


def _embedded(
    name: str, features: ArrayLike, labels: ArrayLike, cameras: ArrayLike | None = None
) -> Embedded:
    rows = as_features(features, name)
    source = of_array(rows, labels, cameras, name)
    return Embedded(source, np.arange(len(rows)), hash_pixels(rows), {"": rows}, "")
