"""`evaluate`: scoring a model on trained classes, new classes or listed pairs."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.data.discover import pick_split
from centerloss.data.inputs import open_labelled
from centerloss.data.pairs import read_pairs
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.files import PathLike, check_output, whole_folder, write_json
from centerloss.metrics.classification import ClassMoments, Floats, Labels, Ranking
from centerloss.metrics.verification import Roc, all_pairs, fold_accuracies, unit
from centerloss.plots.features import MAX_CLASSES, Cloud, draw_features
from centerloss.plots.scores import draw_confusions, draw_roc
from centerloss.recipe import FARS
from centerloss.report import log
from centerloss.runs.model import Model

MARKER = "evaluation.json"
_CONFUSED_PAIRS = 15
_CLOUD_POINTS = 10_000


@dataclass(frozen=True)
class Scores:
    """Metrics and features to draw, under "trained", "new" or "pairs"."""

    metrics: dict[str, dict[str, Any]]
    clouds: dict[str, Cloud]


def evaluate(
    model: Model | PathLike,
    data: PathLike,
    out: PathLike | None = None,
    *,
    pairs: PathLike | None = None,
    new_classes: bool = False,
    fars: Sequence[float] = FARS,
    overwrite: bool = False,
) -> dict[str, dict[str, Any]]:
    """Score `model` on `data`, converted or not; with `out`, write JSON and pictures.

    Classes are matched by name. Those that the model was trained on are scored under
    "trained", and the others, or all with `new_classes`, under "new". With `pairs`,
    an LFW-style list of images in the folder `data`, the result is under "pairs".
    """
    model = model if isinstance(model, Model) else Model(model)
    if not all(0 < far <= 1 for far in fars):
        raise Error(f"the FARs are {list(fars)}; each must be above 0 and at most 1")
    if out is not None:
        check_output(Path(out), [MARKER], overwrite, [Path(data), model.run.path])
    if pairs is not None:
        scores = Scores({"pairs": _pairs(model, Path(data), Path(pairs), fars)}, {})
    else:
        part = pick_split(Path(data), "test", "val")
        source = open_labelled(part, model.run.format)
        scores = score(model, source, fars, new_classes)
    if out is not None:
        with whole_folder(Path(out)) as stage:
            write_json(stage / MARKER, {"data": str(data), **scores.metrics})
            _draw(stage, scores)
    return scores.metrics


def score(
    model: Model, source: Source, fars: Sequence[float], new_classes: bool = False
) -> Scores:
    known = set() if new_classes else set(model.classes)
    trained, new = source.only(known), source.only(source.counts.keys() - known)
    scores = Scores({}, {})
    if len(new.counts) > 1 and max(new.counts.values()) > 1:
        scores.metrics["new"], scores.clouds["new"] = _new(model, new, fars)
    elif new.counts:
        problem = (
            f"{new.classes[0]!r} is new to the model, and scoring new classes takes "
            "two or more, one of them with two images"
        )
        if not trained.counts:
            raise Error(problem)
        log.warning("left out %d images: %s", new.counts.total(), problem)
    if trained.counts:
        scores.metrics["trained"], scores.clouds["trained"] = _trained(model, trained)
    return scores


class _Survey:
    """What is gathered on any classes: scatter, and some features to draw."""

    def __init__(self, source: Source, width: int) -> None:
        self.classes = source.classes
        self._labels = {name: label for label, name in enumerate(self.classes)}
        self._moments = ClassMoments(len(self.classes), width)
        self._kept: list[tuple[Floats, Labels]] = []

    def add(self, features: Floats, names: list[str]) -> Labels:
        labels = np.array([self._labels[name] for name in names])
        room = _CLOUD_POINTS // min(len(self.classes), MAX_CLASSES) * 1.2
        keep = (labels < MAX_CLASSES) & (self._moments.counts[labels] < room)
        if keep.any():
            self._kept.append((features[keep], labels[keep]))
        self._moments.add(features, labels)
        return labels

    def metrics(self) -> dict[str, Any]:
        return {
            "images": int(self._moments.counts.sum()),
            "classes": len(self.classes),
            "scatter": self._moments.scatter(),
        }

    def cloud(self) -> Cloud:
        """With the classes' means as their centers."""
        features, labels = map(np.concatenate, zip(*self._kept, strict=True))
        shown = slice(MAX_CLASSES)
        means = self._moments.means()[shown].astype(np.float32)
        return Cloud(self.classes[shown], features, labels, means)


def _trained(model: Model, source: Source) -> tuple[dict[str, Any], Cloud]:
    survey, centers = _Survey(source, model.feature_width), model.centers
    rows = {name: row for row, name in enumerate(model.classes)}
    by_softmax, by_center = Ranking(), Ranking()
    for output in model.outputs(source, scores=True):
        names = [sample.label for sample in output.samples]
        survey.add(output.features, names)
        labels = np.array([rows[name] for name in names])
        by_softmax.add(output.scores, labels)
        by_center.add(-centers.distances(output.features), labels)
    metrics = survey.metrics() | {
        "softmax": by_softmax.accuracy(),
        "nearest_center": by_center.accuracy(),
        "most_confused": by_softmax.most_confused(model.classes, _CONFUSED_PAIRS),
    }
    cloud = survey.cloud()
    return metrics, replace(cloud, centers=centers.for_classes(cloud.classes).vectors)


def _new(
    model: Model, source: Source, fars: Sequence[float]
) -> tuple[dict[str, Any], Cloud]:
    survey, labels = _Survey(source, model.feature_width), []
    with tempfile.TemporaryFile() as file:
        for output in model.outputs(source):
            names = [sample.label for sample in output.samples]
            labels.append(survey.add(output.features, names))
            file.write(output.features.data)
        file.flush()
        features = np.memmap(file, np.float32, "r").reshape(-1, model.feature_width)
        rank1, roc = all_pairs(features, np.concatenate(labels))
    return survey.metrics() | {"rank1": rank1} | roc.summary(fars), survey.cloud()


def _pairs(
    model: Model, root: Path, listing: Path, fars: Sequence[float]
) -> dict[str, Any]:
    pairs = read_pairs(listing, root)
    features = unit(model.embed(pairs.files))
    similarity = np.array([features[a] @ features[b] for a, b in pairs.rows])
    accuracies = fold_accuracies(similarity, pairs.same, pairs.folds)
    return {
        "accuracy": float(accuracies.mean()),
        "standard_error": float(accuracies.std(ddof=1) / np.sqrt(len(accuracies))),
        "folds": accuracies.tolist(),
    } | Roc.from_scores(similarity, pairs.same).summary(fars)


def _draw(folder: Path, scores: Scores) -> None:
    for kind, metrics in scores.metrics.items():
        if cloud := scores.clouds.get(kind):
            title = f"{len(cloud.classes)} of {metrics['classes']:,} {kind} classes"
            draw_features(folder / f"features-{kind}.png", {title: cloud})
        if metrics.get("most_confused"):
            draw_confusions(folder / "confused.png", metrics["most_confused"])
        if "roc" in metrics:
            label = f"area {metrics['auc']:.4f}"
            draw_roc(folder / "roc.png", {label: metrics["roc"]})
