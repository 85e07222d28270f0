"""`calibrate`: thresholds from images that the model never saw."""

import math
from typing import Any

import numpy as np

from centerloss.data.opening import Data, open_data
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.evaluation.exposure import Exposure, computed_on, same_names
from centerloss.files import PathLike, replacing
from centerloss.inference import calibration, rejection
from centerloss.inference.calibration import Calibration
from centerloss.inference.model import Model
from centerloss.inference.rejection import Rejection
from centerloss.metrics.arrays import sample_by_class
from centerloss.metrics.verification import all_pairs, lowest_far_of
from centerloss.report import log

MOST_IMAGES = 20_000


def calibrate(
    model: Model | PathLike,
    data: Data,
    far: float | None = None,
    *,
    keep: float | None = None,
    score: str | None = None,
    new_classes: bool = False,
    same_classes: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> Calibration | Rejection:
    """Find a threshold, and store it in the run for these weights.

    On new classes, it is the similarity that at most a share `far` of different-class
    pairs exceed. With `keep`, on held-out images of the trained classes, it is the
    `score` past which `predict` says "unknown", and it keeps that share of them.
    Replacing a threshold from other data takes `overwrite`.
    """
    model = model if isinstance(model, Model) else Model(model)
    if (far if keep is not None else score) is not None:
        raise Error(
            "--far is for new classes, and --keep for trained ones, so calibrate once "
            "for each; --score goes with --keep"
        )
    source = open_data(data, model.run.format, **reading).pick("val", "test", "gallery")
    exposure = Exposure(model, source, same_names(new_classes, same_classes))
    result: Calibration | Rejection
    old: Calibration | Rejection | None
    if keep is None:
        far = calibration.FAR if far is None else far
        result, old = _for_pairs(model, source, exposure, far), model.calibration
        folder = calibration.folder_of(model.run.path, model.digest)
    else:
        score = score or rejection.best_score(model.run)
        result, old = (
            _for_classes(model, source, exposure, keep, score),
            model.rejection,
        )
        folder = rejection.folder_of(model.run.path, model.digest, model.tables_digest)
    digest = result.computed_on["data_digest"]
    if old and old.computed_on["data_digest"] != digest and not overwrite:
        raise Error(
            f"these weights were calibrated on {old.computed_on['data']}; pass "
            "--overwrite to replace that"
        )
    kind = calibration.KIND if keep is None else rejection.KIND
    with replacing(folder, kind, overwrite=True) as stage:
        result.save(stage)
    return result


def _for_pairs(
    model: Model, source: Source, exposure: Exposure, far: float
) -> Calibration:
    calibration.check_rate(far)
    usable = (source.labels >= 0) & ~exposure.named(source)
    left_out = len(source) - int(usable.sum())
    if usable.any():
        source = source.select(usable)
        sample = source.select(sample_by_class(source.labels, MOST_IMAGES, 2))
        found = model.embedded(sample.compact())
        usable = ~exposure.trained(found).classes
        left_out += int((~usable).sum())
    if not usable.any():
        raise Error(
            f"every class of {source.name} was trained on. For verify and galleries, "
            "hold some out with `convert --hold-out-by classes`. For the classifier to "
            'say "unknown", pass --keep 0.95'
        )
    if left_out:
        log.warning("left out %s images of trained classes or none", f"{left_out:,}")
    found = found.select(usable)
    labels = found.source.labels
    if (lowest := lowest_far_of(labels)) == 1:
        raise Error(
            f"{source.name} is too small to support any false accept rate: it has "
            f"{len(labels):,} images of {len(np.unique(labels)):,} classes that were "
            "not trained on. Calibrate on more classes, or use --threshold"
        )
    calibration.note_if_unsupported(far, lowest, labels, source.name, "pairs")
    roc = all_pairs(found.features, labels).roc
    point = roc.point(calibration.rate_to_allow(far, lowest))
    order = np.random.default_rng(0).permutation(len(found))
    return Calibration(
        max(far, lowest),
        point["threshold"],
        point["tar"] if roc.same_pairs else None,
        computed_on(model, found),
        found.source.classes,
        found.features[order],
        labels[order],
        found.hashes[order],
    )


def _for_classes(
    model: Model, source: Source, exposure: Exposure, keep: float, score: str
) -> Rejection:
    ranker, usable = model.ranker, exposure.labels(source) >= 0
    rejection.check_share(keep)
    rejection.check_score(score, ranker.measures)
    if usable.any():
        # At random, so that each class counts as often as it occurs.
        rows = np.random.default_rng(0).permutation(np.flatnonzero(usable))
        found = model.embedded(source.select(rows[:MOST_IMAGES]), ranker.blobs)
        usable = ~exposure.trained(found).images
    needed = math.ceil(keep / (1 - keep) - 1e-9) if keep < 1 else 1
    if usable.sum() < needed:
        raise Error(
            f"{source.name} has {usable.sum():,} held-out images of the model's "
            f"classes, and keeping {100 * keep:g}% takes {needed:,} or more; hold some "
            "out with `convert --hold-out 0.2`"
        )
    if not usable.all():
        log.warning("left out %s training images", f"{(~usable).sum():,}")
    found = found.select(usable)
    known = rejection.sureness(ranker.measure(found.blobs)[1], score)
    return Rejection(score, keep, computed_on(model, found), np.sort(known))
