"""The section of trained classes, which the model's own class tables answer for."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from centerloss.evaluation.section import (
    Row,
    Section,
    cloud_of,
    described,
    rounded,
    survey,
    worst,
)
from centerloss.evaluation.sheets import Sheet, Shown
from centerloss.inference import rejection
from centerloss.inference.embedded import Embedded
from centerloss.inference.model import Model
from centerloss.metrics import classification
from centerloss.metrics.arrays import Labels, rows_of, similarities
from centerloss.metrics.identification import told_apart
from centerloss.run import CENTERS

_CONFUSED_PAIRS = 15


def trained(
    model: Model, found: Embedded, labels: Labels, strangers: Embedded | None = None
) -> Section:
    """`labels` are the images' rows in the model's tables. `strangers` are images of
    new classes, which it should call unknown."""
    source, metrics, ranker = found.source, survey(found), model.ranker
    best, measures = ranker.measure(found.blobs, 5)
    chooser = "softmax" if ranker.classifier else "nearest_center"
    metrics[chooser] = classification.accuracy(best, labels)
    if ranker.classifier and ranker.centers:
        nearest = ranker.centers.table.search(found.blobs[ranker.centers.blob], 5)
        metrics["nearest_center"] = classification.accuracy(nearest.rows, labels)
    measure = "probability" if ranker.classifier else "similarity"
    predicted, sureness = best[:, 0], measures[measure][:, 0]
    if strangers is not None:
        held = model.rejection
        score = held.score if held else rejection.best_score(model.run)
        known = rejection.sureness(measures, score)
        unknown = rejection.sureness(ranker.measure(strangers.blobs)[1], score)
        metrics["unknown"] = {"score": score, "images": len(unknown)}
        metrics["unknown"] |= told_apart(known, unknown)
        if held:
            limit = rejection.sign(score) * held.threshold
            metrics["unknown"]["calibrated"] = {
                "threshold": held.threshold,
                "kept": float(np.mean(known > limit)),
                "false_accepts": float(np.mean(unknown > limit)),
            }
    matrix = classification.confusion(predicted, labels, model.classes)
    metrics |= {
        "recall": classification.recalls(predicted, labels, model.classes),
        "confusion": matrix,
        "most_confused": classification.most_confused(matrix, _CONFUSED_PAIRS),
        "computed_on": {"tables_digest": model.tables_digest},
    }

    def rows() -> Iterator[Row]:
        for row, label in enumerate(predicted.tolist()):
            yield described(source, row) | {
                "predicted": model.classes[label] if label >= 0 else "",
                "right": int(label == labels[row]),
                measure: rounded(sureness[row]),
            }

    groups = []
    for row in worst((predicted != labels) & (predicted >= 0), sureness):
        note = f"{measure} {sureness[row]:.2f}"
        # Of the class that it was taken for, the image that is most like it.
        others = np.flatnonzero(labels == predicted[row])[:1000]
        taken_for = Shown(source, None, note, False, model.classes[predicted[row]])
        if len(others):
            alike = similarities(found.features[others], found.features[[row]])
            taken_for = taken_for._replace(row=others[alike.argmax()])
        groups.append([Shown(source, row), taken_for])
    title = "The surest mistakes: each image, then one of the class it was taken for"
    if CENTERS in model.tables:
        cloud = cloud_of(source, found.blobs[model.run.tables[CENTERS].input])
        shown = rows_of(cloud.classes, model.classes)
        cloud = replace(cloud, centers=model.tables[CENTERS].vectors[shown])
    else:
        cloud = cloud_of(source, found.features)
    return Section(metrics, rows, {"mistakes-trained.png": Sheet(title, groups)}, cloud)
