"""`whiten`: center loss in closed form.

For a linear map W, center loss at the class means is tr(W S W') / 2, where S is the
covariance within classes. Among maps of one determinant, W = S^(-1/2) minimizes it.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from caffe.proto import caffe_pb2
from centerloss.data.batches import read_batches
from centerloss.data.opening import Data, open_data, paths_in
from centerloss.data.seen import SEEN, Seen
from centerloss.data.source import JUNK, Parts, Source
from centerloss.errors import Error
from centerloss.evaluation import open_set, summary
from centerloss.evaluation.exposure import Exposure, same_names
from centerloss.files import PathLike, replacing, write_json
from centerloss.inference.embedded import Embedded, Output, gather
from centerloss.inference.model import Model
from centerloss.inference.provenance import Provenance
from centerloss.metrics.arrays import Mask, sample_by_class
from centerloss.metrics.centers import class_means
from centerloss.metrics.whitening import Whitening, whitening
from centerloss.nets import loading
from centerloss.nets.layers import FIXED, free_name, input_layer
from centerloss.nets.weights import write_weights
from centerloss.report import log
from centerloss.run import CENTERS, KIND, Run, Table

REPORT = "whitening.json"
MAX_WIDTH = 8192
_FOLDS = 3
_MOST_JUDGED = 10_000  # Images in each fold.
_FIGURES = {"rank1": "rank-1", "map_at_r": "MAP@R", "map": "mAP", "eer": "EER"}


def whiten(
    model: Model | PathLike | None,
    data: Data,
    out: PathLike,
    *,
    new_classes: bool = False,
    same_classes: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> Model:
    """Write the run `out`: `model`, and a layer that whitens `data` within classes.

    With None for `model`, the data are plain vectors. It is judged on classes that
    neither the net nor the layer was fitted to, and a worse model is not written.
    """
    model = model if model is None or isinstance(model, Model) else Model(model)
    inputs = [*paths_in(data), *([model.run.path] if model else [])]
    with replacing(Path(out), KIND, overwrite, inputs) as stage:
        parts = open_data(data, model.run.format if model else None, **reading)
        source = parts.pick("train")
        start = _Start(model, same_names(new_classes, same_classes))
        fitted = start.embed(source.select(source.labels >= 0))
        if (width := fitted.features.shape[1]) > MAX_WIDTH:
            raise Error(f"the feature has {width:,} values; the limit is {MAX_WIDTH:,}")
        layer = whitening(fitted.features, fitted.source.labels)
        report = _judge(start, parts, fitted, layer)
        _refuse_if_worse(report)
        _write_run(stage, start, fitted, layer)
        write_json(stage / REPORT, report | {"shrinkage": layer.shrinkage})
    return Model(out)


def report_text(report: dict[str, Any]) -> str:
    rows = [["", "before", "after"]]
    for key in report["before"]:
        values = (summary.show("", report[side][key]) for side in ("before", "after"))
        rows.append([_FIGURES[key], *values])
    title = f"Judged on {report['judged_on']}{summary.HELD_OUT[report['held_out']]}"
    return f"{title}\n{summary.table(rows)}"


@dataclass(frozen=True)
class _Start:
    """The model that is whitened, or None for vectors as they are."""

    model: Model | None
    said: bool | None

    @property
    def provenance(self) -> Provenance:
        return self.model.provenance if self.model else Provenance(None, set(), True)

    def embed(self, source: Source) -> Embedded:
        if self.model:
            return self.model.embedded(source.compact())
        if not (source.format and source.format.is_vector):
            raise Error(f"{source.name} holds images; name the run that embeds them")
        outputs = (
            Output(batch, {"data": batch.pixels.reshape(len(batch.rows), -1)})
            for batch in read_batches(source, source.format)
        )
        return gather(source.compact(), outputs, "data")

    def untrained(self, found: Embedded) -> Mask:
        """The images of classes that the net is not known to be trained on."""
        if self.model is None:
            return np.ones(len(found), bool)
        return ~Exposure(self.model, found.source, self.said).trained(found).classes


def _judge(
    start: _Start, parts: Parts, fitted: Embedded, layer: Whitening
) -> dict[str, Any]:
    """On another part of the data if one has new classes, or by cross-validation."""
    found = _on_other_part(start, parts, fitted, layer) or _by_folds(start, fitted)
    judged_on, folds = found
    before, after = (
        {
            key: float(np.mean([fold[side][key] for fold in folds]))
            for key in _FIGURES
            if key in folds[0][side]
        }
        for side in (0, 1)
    )
    return {
        "judged_on": judged_on,
        "held_out": start.provenance.complete or None,
        "queries": sum(fold[0].get("queries") or fold[0]["images"] for fold in folds),
        "before": before,
        "after": after,
    }


_Folds = list[list[dict[str, Any]]]  # Each one's metrics before and after.


def _on_other_part(
    start: _Start, parts: Parts, fitted: Embedded, layer: Whitening
) -> tuple[str, _Folds] | None:
    def unfitted(source: Source) -> Embedded | None:
        wanted = (source.labels >= 0) & (source.labels_in(fitted.source.classes) < 0)
        if not wanted.any():
            return None
        found = start.embed(source.select(wanted))
        labels = found.source.labels
        copied = np.isin(labels, labels[np.isin(found.hashes, fitted.hashes)])
        kept = start.untrained(found) & ~copied
        return found.select(kept) if kept.any() else None

    for part in ("val", "test"):
        found = unfitted(parts[part]) if part in parts and len(parts) > 1 else None
        if found and open_set.has_pairs(found.source.labels):
            classes = np.count_nonzero(found.source.sizes)
            return f"{classes:,} new classes of {parts[part].name}", [
                _both(found, layer)
            ]
    if (
        "query" in parts
        and "gallery" in parts
        and (queries := unfitted(parts["query"]))
    ):
        gallery = start.embed(parts["gallery"].select(parts["gallery"].labels != JUNK))
        sides = (queries, gallery), (_mapped(queries, layer), _mapped(gallery, layer))
        metrics = [open_set.retrieval(*side).metrics for side in sides]
        return f"{len(queries):,} queries of {parts['query'].name}", [metrics]
    return None


def _by_folds(start: _Start, fitted: Embedded) -> tuple[str, _Folds]:
    labels, sizes = fitted.source.labels, fitted.source.sizes
    classes = np.unique(labels[start.untrained(fitted) & (sizes[labels] > 1)])
    if len(classes) < 2 * _FOLDS:
        raise Error(
            f"{fitted.source.name} has {len(classes)} classes of two images or more "
            f"that the net was not trained on, and judging takes {2 * _FOLDS}. On a "
            "net's own training data whitening often hurts; give other classes"
        )
    order, folds = np.random.default_rng(0).permutation(classes), []
    for fold in range(_FOLDS):
        judged = np.isin(labels, order[fold::_FOLDS])
        rest = fitted.select(~judged)
        layer = whitening(rest.features, rest.source.labels)
        folds.append(_both(fitted.select(judged), layer))
    how = f"in {_FOLDS} folds, each whitened by the rest"
    return f"{len(classes):,} classes of {fitted.source.name} {how}", folds


def _both(found: Embedded, layer: Whitening) -> list[dict[str, Any]]:
    found = found.select(sample_by_class(found.source.labels, _MOST_JUDGED, 10))
    sides, rates = (found, _mapped(found, layer)), open_set.Rates([1])
    return [open_set.new(side, rates).metrics for side in sides]


def _mapped(found: Embedded, layer: Whitening) -> Embedded:
    return replace(found, blobs={found.feature: layer(found.features)})


def _refuse_if_worse(report: dict[str, Any]) -> None:
    """Rank-1 rests on one match a query, so it may fall by its standard error."""
    before, after = report["before"], report["after"]
    main = "map" if "map" in before else "map_at_r"
    error = math.sqrt(before["rank1"] * (1 - before["rank1"]) / report["queries"])
    if after[main] < before[main] or after["rank1"] < before["rank1"] - error:
        raise Error(
            f"whitening makes it worse, so no run is written\n{report_text(report)}"
        )


def _write_run(stage: Path, start: _Start, fitted: Embedded, layer: Whitening) -> None:
    source, model, width = fitted.source, start.model, len(layer.mean)
    if model:
        run, net = model.run, loading.up_to(model.run.deploy(), [model.run.feature])
        names = (each.name for each in net.layer)
        weights = {n: model.layer_weights[n] for n in names if n in model.layer_weights}
    else:
        assert source.format
        run, weights = Run(stage, [], source.format, [0] * width, 1, feature="data"), {}
        net = caffe_pb2.NetParameter(layer=[input_layer("data", source.format.shape)])
    name, centers = (free_name(net.layer, n) for n in ("whitened", CENTERS))
    added = net.layer.add(name=name, type="InnerProduct", param=[FIXED] * 2)
    added.bottom.append(run.feature)
    added.top.append(name)
    added.inner_product_param.num_output = width
    source = source.compact()
    means = class_means(fitted.features, source.labels, len(source.classes))
    weights[name] = [layer.matrix, -layer.matrix @ layer.mean]
    weights[centers] = [layer(means)]
    earlier = start.provenance
    run = Run(
        *(stage, source.classes, run.format, run.mean, run.scale, run.input, name),
        tables={CENTERS: Table(centers, name, "distance")},
        earlier_classes=sorted(earlier.classes.difference(source.classes)),
        history_known=earlier.complete,
    )
    seen = Seen(np.sort(fitted.hashes), None, source.numbering())
    (seen.joined(earlier.seen) if earlier.seen else seen).save(stage / SEEN)
    loading.write_prototxt(stage / "deploy.prototxt", net)
    write_weights(run.model, weights)
    run.save()
    log.info("Fitted to %s images of %s classes", f"{len(fitted):,}", f"{len(means):,}")
