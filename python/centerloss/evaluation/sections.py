"""Each kind of evaluation: its figures, its rows of detail and its worst mistakes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from centerloss.data.source import Source
from centerloss.inference.backbone import digest_arrays
from centerloss.inference.embedded import Embedded
from centerloss.inference.model import Model
from centerloss.metrics import classification
from centerloss.metrics.arrays import (
    Floats,
    Labels,
    Mask,
    blocks,
    rows_of,
    similarities,
)
from centerloss.metrics.centers import class_means, scatter
from centerloss.metrics.identification import open_set
from centerloss.metrics.retrieval import Part, retrieve
from centerloss.metrics.verification import Roc, all_pairs, fold_verdicts
from centerloss.plots.features import MAX_CLASSES, Cloud
from centerloss.plots.sheets import Sheet, Tile
from centerloss.run import CENTERS, CLASSIFIER

_CONFUSED_PAIRS = 15
_CLOUD_POINTS = 10_000
_WORST = 30
_QUERIES_SHOWN = 5

Row = dict[str, Any]


@dataclass(frozen=True)
class Section:
    metrics: dict[str, Any]
    rows: Callable[[], Iterable[Row]]  # One for each image, query or pair.
    sheet: Sheet
    cloud: Cloud | None = None


def trained(model: Model, found: Embedded, labels: Labels) -> Section:
    """`labels` are the images' rows in the model's tables."""
    source, metrics, answers = found.source, _survey(found), {}
    for name, key in ((CLASSIFIER, "softmax"), (CENTERS, "nearest_center")):
        if table := model.tables.get(name):
            features = found.blobs[model.run.tables[name].input]
            answers[name] = table.search(features, 5, softmax=name == CLASSIFIER)
            metrics[key] = classification.accuracy(answers[name].rows, labels)
    answer = next(iter(answers.values()))
    predicted, by_softmax = answer.rows[:, 0], answer.probabilities is not None
    sureness = answer.scores if answer.probabilities is None else answer.probabilities
    sureness, measure = sureness[:, 0], "probability" if by_softmax else "similarity"
    metrics["most_confused"] = classification.most_confused(
        predicted, labels, model.classes, _CONFUSED_PAIRS
    )
    tables = digest_arrays(table.vectors for table in model.tables.values())
    metrics["computed_on"] = {"tables_digest": tables}

    def rows() -> Iterator[Row]:
        for row, label in enumerate(predicted.tolist()):
            yield described(source, row) | {
                "predicted": model.classes[label] if label >= 0 else "",
                "right": int(label == labels[row]),
                measure: _rounded(sureness[row]),
            }

    groups = []
    for row in _worst((predicted != labels) & (predicted >= 0), sureness):
        note = f"{measure} {sureness[row]:.2f}"
        # Of the class that it was taken for, the image that is most like it.
        others = np.flatnonzero(labels == predicted[row])[:1000]
        taken_for = Tile(source, None, note, False, model.classes[predicted[row]])
        if len(others):
            alike = similarities(found.features[others], found.features[[row]])
            taken_for = taken_for._replace(row=others[alike.argmax()])
        groups.append([Tile(source, row), taken_for])
    title = "The surest mistakes: each image, then one of the class it was taken for"
    if CENTERS in model.tables:
        cloud = _cloud(source, found.blobs[model.run.tables[CENTERS].input])
        shown = rows_of(cloud.classes, model.classes)
        cloud = replace(cloud, centers=model.tables[CENTERS].vectors[shown])
    else:
        cloud = _cloud(source, found.features)
    return Section(metrics, rows, Sheet(title, groups), cloud)


def new(model: Model, found: Embedded, fars: Sequence[float]) -> Section:
    source, labels = found.source, found.source.labels
    result = all_pairs(found.features, labels)
    same, different, right = result.same, result.different, result.right
    metrics = _survey(found) | {"rank1": result.rank1}
    metrics |= _verification(model, found, result.roc, fars)
    metrics["open_set"] = open_set(found.features, labels)
    nearest = np.where(right, same.row, different.row)
    similarity = np.maximum(same.similarity, different.similarity)

    def rows() -> Iterator[Row]:
        for row, other in enumerate(nearest.tolist()):
            yield described(source, row) | {
                "predicted": source.classes[labels[other]],
                "right": int(right[row]) if same.row[row] >= 0 else "",
                "similarity": _rounded(similarity[row]),
                "nearest_image": source.origin(other),
            }

    lead = different.similarity - same.similarity
    groups = [
        [
            Tile(source, row),
            *(
                Tile(source, kind.row[row], f"{kind.similarity[row]:.2f}", kind is same)
                for kind in (different, same)
            ),
        ]
        for row in _worst(~right & (same.row >= 0), lead)
    ]
    title = (
        "The worst mistakes: each image, the most similar one (orange), and the most "
        "similar of its own class (blue)"
    )
    return Section(metrics, rows, Sheet(title, groups), _cloud(source, found.features))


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
                details["similarity"] = _rounded(result.similarity[row, 0])
            if scored[row]:
                details["right"] = int(result.first_match[row] == 1)
                details["first_match"] = int(result.first_match[row])
                details["average_precision"] = _rounded(precision[row])
            yield details

    order = np.flatnonzero(scored)[np.argsort(-precision[scored], kind="stable")]
    spread = np.linspace(0, len(order) - 1, 2 * _QUERIES_SHOWN).round().astype(int)
    groups = [
        [
            Tile(query, row, f"AP {precision[row]:.2f}"),
            *(
                Tile(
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
    }
    return Section(metrics, rows, Sheet(title, groups))


def pairs(
    model: Model,
    found: Embedded,
    ends: Labels,
    same: Mask,
    folds: Labels,
    fars: Sequence[float],
) -> Section:
    source, features = found.source, found.features
    similarity = np.concatenate(
        [similarities(*features[ends[part].T]) for part in blocks(len(ends))]
    )
    right = fold_verdicts(similarity, same, folds) == same
    accuracies = np.array([right[folds == fold].mean() for fold in np.unique(folds)])
    metrics = {
        "accuracy": float(accuracies.mean()),
        "standard_error": float(accuracies.std(ddof=1) / np.sqrt(len(accuracies))),
        "folds": accuracies.tolist(),
    } | _verification(model, found, Roc.from_scores(similarity, same), fars)

    def rows() -> Iterator[Row]:
        for row, (first, second) in enumerate(ends.tolist()):
            yield {
                "first": source.origin(first),
                "second": source.origin(second),
                "same": int(same[row]),
                "similarity": _rounded(similarity[row]),
                "right": int(right[row]),
                "fold": int(folds[row]) + 1,
            }

    groups = [
        [
            Tile(source, ends[row, 0], note, kind),
            Tile(source, ends[row, 1], f"{similarity[row]:.2f}", kind),
        ]
        for kind, note, sign in ((True, "same", -1), (False, "different", 1))
        for row in _worst(~right & (same == kind), sign * similarity)[: _WORST // 2]
    ]
    title = (
        "The worst pairs: the same but refused (blue), different but accepted (orange)"
    )
    return Section(metrics, rows, Sheet(title, groups))


def described(source: Source, row: int) -> Row:
    label = source.labels[row]
    return {
        "image": source.origin(row),
        "class": source.classes[label] if label >= 0 else "",
    }


def _rounded(value: Any) -> float:
    return round(float(value), 6)


def _worst(wrong: Mask, badness: Floats) -> Labels:
    rows = np.flatnonzero(wrong)
    return rows[np.argsort(-badness[rows], kind="stable")[:_WORST]]


def _survey(found: Embedded) -> dict[str, Any]:
    return {
        "images": len(found),
        "classes": int(np.count_nonzero(found.source.sizes)),
        "scatter": scatter(found.features, found.source.labels),
    }


def _verification(
    model: Model, found: Embedded, roc: Roc, fars: Sequence[float]
) -> dict[str, Any]:
    metrics = roc.summary(fars) | {"histogram": roc.histogram()}
    if held := model.calibration:
        far, tar = roc.rates(np.array([held.threshold]))
        metrics["calibrated"] = {
            "threshold": held.threshold,
            "asked_far": held.far,
            "far": float(far[0]),
            "tar": float(tar[0]),
            "calibration_images": int(np.isin(found.hashes, held.hashes).sum()),
        }
    return metrics


def _cloud(source: Source, features: Floats) -> Cloud:
    """Some features of the first few classes, with their means as the centers."""
    shown = np.flatnonzero(source.sizes)[:MAX_CLASSES]
    groups = [np.flatnonzero(source.labels == label) for label in shown]
    rows = np.sort(np.concatenate([g[: _CLOUD_POINTS // len(shown)] for g in groups]))
    points, labels = features[rows], np.searchsorted(shown, source.labels[rows])
    names = [source.classes[label] for label in shown]
    return Cloud(names, points, labels, class_means(points, labels, len(shown)))
