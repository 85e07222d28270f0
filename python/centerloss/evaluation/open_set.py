"""The sections that compare features with each other: new classes, queries, pairs.

They take features and labels, and know nothing of the model that made them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from centerloss.evaluation.section import (
    WORST,
    Row,
    Section,
    cloud_of,
    described,
    rounded,
    survey,
    worst,
)
from centerloss.evaluation.sheets import Sheet, Shown
from centerloss.inference.calibration import Calibration, check_rate, check_threshold
from centerloss.inference.embedded import Embedded
from centerloss.metrics import identification, verification
from centerloss.metrics.arrays import Labels, Mask, blocks, similarities
from centerloss.metrics.retrieval import Part, leave_one_out, retrieve
from centerloss.metrics.verification import AllPairs, Roc

_QUERIES_SHOWN = 10


@dataclass(frozen=True)
class Rates:
    """Where pairs are scored: at `fars`, and at a given or a calibrated threshold."""

    fars: Sequence[float]
    threshold: float | None = None
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        for far in self.fars:
            check_rate(far)
        check_threshold(self.threshold)

    def figures(self, found: Embedded, roc: Roc, lowest: float) -> dict[str, Any]:
        metrics = roc.summary(self.fars, lowest) | {"histogram": roc.histogram()}
        point: dict[str, Any]
        if self.threshold is not None:
            point = {"threshold": self.threshold}
        elif held := self.calibration:
            point = {
                "threshold": held.threshold,
                "asked_far": held.far,
                "calibration_images": int(np.isin(found.hashes, held.hashes).sum()),
            }
        else:
            return metrics
        far, tar = roc.rates(np.array([point["threshold"]]))
        point |= {"far": float(far[0]), "tar": float(tar[0])}
        return metrics | {"calibrated": point}


def has_pairs(labels: Labels) -> bool:
    """Whether there are both same-class and different-class pairs."""
    sizes = np.bincount(labels)
    return bool(np.count_nonzero(sizes) > 1 and sizes.max() > 1)


def new(found: Embedded, rates: Rates) -> Section:
    """With no `rates.fars`, pairs are not counted, which halves the time."""
    source, labels = found.source, found.source.labels
    result = leave_one_out(found.features, labels)
    ranks, metrics = result.summary(), survey(found)
    metrics |= {key: ranks[key] for key in ("rank1", "recall_at", "map_at_r")}
    nearest, similarity = result.nearest[:, 0], result.similarity[:, 0]

    def rows() -> Iterator[Row]:
        for row, rank in enumerate(result.first_match.tolist()):
            yield described(source, row) | {
                "predicted": source.classes[labels[nearest[row]]],
                "right": int(rank == 1) if rank else "",
                "similarity": rounded(similarity[row]),
                "nearest_image": source.origin(int(nearest[row])),
            }

    own = result.match_similarity
    groups = [
        [
            Shown(source, row),
            Shown(source, nearest[row], f"{similarity[row]:.2f}", False),
            Shown(source, result.match[row], f"{own[row]:.2f}", True),
        ]
        for row in worst(result.first_match > 1, similarity - own)
    ]
    title = (
        "The worst mistakes: each image, the most similar one (orange), and the most "
        "similar of its own class (blue)"
    )
    sheets = {"mistakes-new.png": Sheet(title, groups)}
    if rates.fars:
        pairs = verification.all_pairs(found.features, labels)
        metrics |= rates.figures(found, pairs.roc, verification.lowest_far_of(labels))
        metrics["open_set"] = identification.open_set(found.features, labels)
        sheets["false-accepts.png"] = _false_accepts(found, pairs)
    return Section(metrics, rows, sheets, cloud_of(source, found.features))


def _false_accepts(found: Embedded, pairs: AllPairs) -> Sheet:
    source, labels = found.source, found.source.labels
    rows = worst(pairs.impostor >= 0, pairs.similarity, len(found))
    classes = np.stack([labels[rows], labels[pairs.impostor[rows]]], axis=1)
    firsts = np.sort(np.unique(classes, axis=0, return_index=True)[1])
    groups = [
        [
            Shown(source, row, "", False),
            Shown(source, pairs.impostor[row], f"{pairs.similarity[row]:.2f}", False),
        ]
        for row in rows[firsts[:WORST]]
    ]
    title = "The first false accepts: the most similar images of two different classes"
    return Sheet(title, groups)


def retrieval(queries: Embedded, images: Embedded) -> Section:
    query, gallery = queries.source, images.source
    labels = query.labels_in(gallery.classes)
    # Where no camera is known, it is the query's own picture that is passed over.
    cameras = np.concatenate([query.cameras, gallery.cameras])
    hashes = np.concatenate([queries.hashes, images.hashes])
    pictures = cameras.max() + 1 + np.unique(hashes, return_inverse=True)[1]
    views = np.where(cameras < 0, pictures, cameras)
    result = retrieve(
        Part(queries.features, labels, views[: len(query)]),
        Part(images.features, gallery.labels, views[len(query) :]),
    )
    precision, scored = result.average_precision, result.first_match > 0

    def rows() -> Iterator[Row]:
        for row, other in enumerate(result.nearest[:, 0].tolist()):
            details = described(query, row)
            if other >= 0:
                nearest = described(gallery, other)
                details["predicted"] = nearest["class"]
                details["nearest_image"] = nearest["image"]
                details["similarity"] = rounded(result.similarity[row, 0])
            if scored[row]:
                details["right"] = int(result.first_match[row] == 1)
                details["first_match"] = int(result.first_match[row])
                details["average_precision"] = rounded(precision[row])
            yield details

    order = np.flatnonzero(scored)[np.argsort(-precision[scored], kind="stable")]
    spread = np.linspace(0, len(order) - 1, _QUERIES_SHOWN).round().astype(int)
    groups = [
        [
            Shown(query, row, f"AP {precision[row]:.2f}"),
            *(
                Shown(
                    gallery, other, f"{score:.2f}", gallery.labels[other] == labels[row]
                )
                for other, score in zip(
                    result.nearest[row], result.similarity[row], strict=True
                )
                if other >= 0
            ),
        ]
        for row in order[np.unique(spread)]
    ]
    title = (
        "Queries, spread from the best to the worst, and their nearest images: blue is "
        "a match, and orange is not"
    )
    metrics = result.summary() | {
        "gallery_images": len(gallery),
        "cameras": len(np.unique(cameras[cameras >= 0])),
        "images_without_camera": int((cameras < 0).sum()),
    }
    return Section(metrics, rows, {"queries.png": Sheet(title, groups)})


def pairs(
    found: Embedded, ends: Labels, same: Mask, folds: Labels, rates: Rates
) -> Section:
    source, features = found.source, found.features
    similarity = np.concatenate(
        [similarities(*features[ends[part].T]) for part in blocks(len(ends))]
    )
    right = verification.fold_verdicts(similarity, same, folds) == same
    accuracies = np.array([right[folds == fold].mean() for fold in np.unique(folds)])
    # An image whose class is not known counts as a class of its own.
    people = np.where(source.labels < 0, ~np.arange(len(source)), source.labels)
    met = np.unique(np.sort(people[ends[~same]], axis=1), axis=0)
    lowest = verification.lowest_far(len(met), int((~same).sum()))
    metrics = {
        "accuracy": float(accuracies.mean()),
        "standard_error": float(accuracies.std(ddof=1) / np.sqrt(len(accuracies))),
        "folds": accuracies.tolist(),
    } | rates.figures(found, Roc.from_scores(similarity, same), lowest)

    def rows() -> Iterator[Row]:
        for row, (first, second) in enumerate(ends.tolist()):
            yield {
                "first": source.origin(first),
                "second": source.origin(second),
                "same": int(same[row]),
                "similarity": rounded(similarity[row]),
                "right": int(right[row]),
                "fold": int(folds[row]) + 1,
            }

    groups = [
        [
            Shown(source, ends[row, 0], note, kind),
            Shown(source, ends[row, 1], f"{similarity[row]:.2f}", kind),
        ]
        for kind, note, sign in ((True, "same", -1), (False, "different", 1))
        for row in worst(~right & (same == kind), sign * similarity)[: WORST // 2]
    ]
    title = (
        "The worst pairs: the same but refused (blue), different but accepted (orange)"
    )
    return Section(metrics, rows, {"mistakes-pairs.png": Sheet(title, groups)})
