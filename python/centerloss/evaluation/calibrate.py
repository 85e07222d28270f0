"""`calibrate`: a threshold from classes that the model never saw."""

from typing import Any

import numpy as np

from centerloss.data.opening import Data, open_data
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.evaluation.exposure import Exposure, computed_on, same_names
from centerloss.files import PathLike, replacing
from centerloss.inference import calibration
from centerloss.inference.calibration import Calibration
from centerloss.inference.model import Model
from centerloss.metrics.verification import all_pairs, lowest_far
from centerloss.report import log

MOST_IMAGES = 20_000


def calibrate(
    model: Model | PathLike,
    data: Data,
    far: float = calibration.FAR,
    *,
    new_classes: bool = False,
    same_classes: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> Calibration:
    """Find the similarity that a share `far` of different-class pairs exceed.

    It is kept in the run, for these weights. Classes that were trained on are left
    out. Replacing a calibration from other data takes `overwrite`.
    """
    model = model if isinstance(model, Model) else Model(model)
    calibration.check_rate(far)
    parts = open_data(data, model.run.format, **reading)
    source = parts.pick("val", "test", "gallery")
    exposure = Exposure(model, source, same_names(new_classes, same_classes))
    usable = (source.labels >= 0) & ~exposure.named(source)
    left_out = len(source) - int(usable.sum())
    if usable.any():
        found = model.embedded(_sample(source.select(usable)).compact())
        usable = ~exposure.trained(found).classes
        left_out += int((~usable).sum())
    if not usable.any():
        raise Error(
            f"every class of {source.name} was trained on, so it says nothing about "
            "strangers; hold some out with `convert --hold-out-by classes`"
        )
    if left_out:
        log.warning("left out %s images of trained classes or none", f"{left_out:,}")
    found = found.select(usable)
    labels = found.source.labels
    calibration.require_enough(far, lowest_far(labels), labels, source.name)
    origin = computed_on(model, found)
    old = None if overwrite else model.calibration
    if old and old.computed_on["data_digest"] != origin["data_digest"]:
        raise Error(
            f"these weights were calibrated on {old.computed_on['data']}; pass "
            "--overwrite to replace that"
        )
    roc = all_pairs(found.features, labels).roc
    point, order = roc.at(far), np.random.default_rng(0).permutation(len(found))
    result = Calibration(
        far,
        point["threshold"],
        point["tar"] if roc.same_pairs else None,
        origin,
        found.source.classes,
        found.features[order],
        labels[order],
        found.hashes[order],
    )
    folder = calibration.folder_of(model.run.path, model.digest)
    with replacing(folder, calibration.KIND, overwrite=True) as stage:
        result.save(stage)
    return result


def _sample(source: Source) -> Source:
    """At most MOST_IMAGES, taken two at a time from as many classes as possible."""
    if len(source) <= MOST_IMAGES:
        return source
    random = np.random.default_rng(0)
    labels = random.permutation(len(source.classes))[source.labels]
    order = np.lexsort((random.random(len(source)), labels))
    place = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    chosen = order[np.argsort(place // 2, kind="stable")[:MOST_IMAGES]]
    return source.select(np.sort(chosen))
