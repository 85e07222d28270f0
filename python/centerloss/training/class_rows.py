"""The rows that a fine-tuned run's class tables start with."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.backbones.base import BATCH_NORM
from centerloss.data.source import Source
from centerloss.nets.builder import Design
from centerloss.nets.head import NECK
from centerloss.report import log
from centerloss.run import CENTERS, CLASSIFIER, Run
from centerloss.training.start import Start

_MOST_IMAGES, _MOST_OF_A_CLASS = 20_000, 20  # That the class means are taken from.
_SHARPNESS = 10  # Of a new classifier's scores, for features of total variance 1.


def carry_rows(parent: Run, design: Design, net: Any) -> list[str]:
    """Copy the rows of the classes that both runs have, and name the tables."""
    rows = {name: row for row, name in enumerate(parent.classes)}
    old = np.array([rows.get(name, -1) for name in design.train.classes])
    new, carried = np.flatnonzero(old >= 0), []
    for name, table in design.tables.items() if len(new) else ():
        theirs, blobs = parent.tables.get(name), net.params[table.layer]
        if not theirs or (theirs.scoring, theirs.input) != (table.scoring, table.input):
            continue
        vectors, bias = parent.rows(name)
        if vectors.shape[1] == blobs[table.blob].shape[1]:
            blobs[table.blob].data[new] = vectors[old[new]]
            if bias is not None and table.bias is not None:
                blobs[table.bias].data[new] = bias[old[new]]
            carried.append(name)
    if carried:
        log.info(
            "%d of %d classes keep their %s from %s",
            *(len(new), len(old), " and ".join(carried), design.recipe.weights),
        )
    return carried


def start_at_class_means(
    start: Start, design: Design, net: Any, skip: list[str]
) -> None:
    """Make the tables, but for those in `skip`, answer with the nearest class mean.

    The model is then of use before its first step, so there is a start to beat, and no
    random classifier sends its gradients through the pretrained layers.
    """
    tables = {name: table for name, table in design.tables.items() if name not in skip}
    if not tables:
        return
    classes, means, variances = _class_means(start, design.train.source())
    if CENTERS in tables and design.recipe.init == "first_batch":
        net.params[tables[CENTERS].layer][tables[CENTERS].blob].data[classes] = means
    if (table := tables.get(CLASSIFIER)) is None:
        return
    middle = means.mean(axis=0)
    if design.recipe.neck:
        statistics, gain = net.params[NECK], net.params[f"{NECK}_scale"][0].data
        for blob, values in zip(statistics, (middle, variances, 1), strict=True):
            blob.data[...] = values
        slope = gain / np.sqrt(variances + BATCH_NORM["eps"])
        means, variances, middle = (
            (means - middle) * slope,
            variances * slope**2,
            0 * middle,
        )
    blobs = net.params[table.layer]
    rows = blobs[table.blob].data
    if table.bias is None:  # Rows of one length score by the cosine.
        length = np.linalg.norm(rows[0])
        if table.scoring == "dot":
            length = _SHARPNESS / np.sqrt(variances.sum() or 1)
        lengths = np.linalg.norm(means, axis=1, keepdims=True)
        rows[classes] = means * (length / np.maximum(lengths, 1e-12))
    else:  # The score is -|x - mean|^2 / 2, plus what is equal for all classes.
        slopes = (means - middle) * (_SHARPNESS / (variances.sum() or 1))
        rows[classes] = slopes
        blobs[table.bias].data[classes] = -(slopes * (means + middle)).sum(axis=1) / 2


def _class_means(
    start: Start, train: Source
) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float64]]:
    """The classes with images, their means, and each value's variance over them all."""
    order = np.argsort(train.labels, kind="stable")  # A data set is shuffled.
    labels = train.labels[order]
    place = np.arange(len(order)) - np.searchsorted(labels, labels)
    each = np.clip(_MOST_IMAGES // len(train.classes), 1, _MOST_OF_A_CLASS)
    sample = train.select(order[place < each])
    classes, rows, counts = np.unique(sample.labels, False, True, True)
    sums: Any = None
    done, squares = 0, np.zeros(1)
    for features in start.features(sample):
        if sums is None:
            sums = np.zeros((len(classes), features.shape[1]), np.float32)
        np.add.at(sums, rows[done : done + len(features)], features)
        done, squares = (
            done + len(features),
            squares + np.square(features, dtype=float).sum(0),
        )
    variances = squares / done - np.square(sums.sum(axis=0, dtype=float) / done)
    sums /= counts[:, None]
    return classes, sums, np.maximum(variances, 0)
