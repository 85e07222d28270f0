"""`evaluate`: scoring a model on trained or new classes, queries or listed pairs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from centerloss.data.opening import Data, open_data
from centerloss.data.pairs import is_packed_pairs, read_pairs
from centerloss.errors import Error
from centerloss.evaluation.exposure import same_names
from centerloss.evaluation.scoring import Scorer, Scores
from centerloss.evaluation.section import Row, Section, described
from centerloss.files import (
    Kind,
    PathLike,
    read_json,
    replacing,
    write_csv,
    write_json,
)
from centerloss.inference.model import Model
from centerloss.metrics.verification import FARS
from centerloss.plots import scores as plots
from centerloss.plots.features import draw_features
from centerloss.report import log

MARKER = "evaluation.json"
KIND = Kind(
    "evaluation",
    MARKER,
    keys=("data",),
    version1=("features-trained.png", "features-new.png", "confused.png", "roc.png"),
)
_MATRIX_CLASSES = 40  # A larger confusion matrix cannot be read in a picture.
_PAIR_COLUMNS = ("first", "second", "same", "similarity", "right", "fold")
_IMAGE_COLUMNS = (
    *("image", "class", "scored_as", "predicted", "right"),
    *("probability", "similarity", "nearest_image"),
)
_QUERY_COLUMNS = (*_IMAGE_COLUMNS, "first_match", "average_precision")


def evaluate(
    model: Model | PathLike,
    data: Data,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """Score `model` on `data`, converted or not; with `out`, write files there too.

    The options are those of `score_data`. Classes that the model was trained on are
    scored under "trained", and others under "new". Query and gallery parts give
    "retrieval", and a list of pairs gives "pairs".
    """
    model = model if isinstance(model, Model) else Model(model)
    if out is None:
        return score_data(model, data, **options).metrics
    with replacing(Path(out), KIND, overwrite) as stage:
        scores = score_data(model, data, **options)
        _write(stage, model, scores, _identity(scores, options))
    return scores.metrics


def evaluate_to_folder(
    model: Model,
    data: Path,
    out: Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> tuple[dict[str, dict[str, Any]], Path | None]:
    """`evaluate`, and the folder that it wrote; None if the run is read-only.

    By default that is RUN/evaluation-NAME, or -2 and on if that has another result.
    """
    if out is not None:
        return evaluate(model, data, out, overwrite=overwrite, **options), out
    scores = score_data(model, data, **options)
    identity = _identity(scores, options)
    name = f"evaluation-{data.resolve().name[:48]}"
    name += "-pairs" if options.get("pairs") else ""
    for number in count(1):
        out = model.run.path / (name if number == 1 else f"{name}-{number}")
        if not out.exists():
            break
        with suppress(Error, OSError):
            if read_json(out / MARKER, "identity")["identity"] == identity:
                break
    assert out is not None
    try:
        with replacing(out, KIND, overwrite=out.exists()) as stage:
            _write(stage, model, scores, identity)
    except OSError as error:
        log.warning(
            "cannot write %s (%s); for the tables and pictures, pass --out",
            *(out, error.strerror),
        )
        return scores.metrics, None
    return scores.metrics, out


def score_data(
    model: Model,
    data: Data,
    *,
    pairs: PathLike | None = None,
    gallery: Data | None = None,
    new_classes: bool = False,
    same_classes: bool = False,
    include_trained: bool = False,
    fars: Sequence[float] = FARS,
    threshold: float | None = None,
    **reading: Any,
) -> Scores:
    """`pairs` lists images in the folder `data`. With `gallery`, `data` is the queries.

    `new_classes` and `same_classes` say whether a trained class's name means that
    class. `include_trained` also scores what the model was trained on. Pairs are
    scored at `threshold` in place of the calibrated one.
    """
    if pairs is not None and gallery is not None:
        raise Error("give --pairs or --gallery, not both")
    said = same_names(new_classes, same_classes)
    scorer = Scorer(model, fars, said, include_trained, threshold)
    if isinstance(data, str | os.PathLike):
        if pairs is not None or is_packed_pairs(Path(data)):
            listing = Path(pairs or data)
            return scorer.pairs(read_pairs(listing, Path(data)), listing)
    elif pairs is not None:
        raise Error("with `pairs`, the data must be the folder of their images")
    parts = open_data(data, model.run.format, **reading)
    if gallery is not None:
        images = open_data(gallery, model.run.format, **reading)
        return scorer.retrieval(parts.pick("query"), images.pick("gallery"))
    if "query" in parts and "gallery" in parts:
        return scorer.retrieval(parts["query"], parts["gallery"])
    return scorer.classes(parts.pick("test", "val"))


def _identity(scores: Scores, options: dict[str, Any]) -> dict[str, Any]:
    """Equal for evaluations of the same images with the same weights and settings."""
    identity = {"fars": list(options.get("fars", FARS))}
    for kind, metrics in scores.metrics.items():
        origin = metrics["computed_on"]
        digests = [origin[key] for key in origin if key.endswith("_digest")]
        threshold = metrics.get("calibrated", {}).get("threshold")
        identity["precision"] = origin["precision"]
        identity[kind] = [
            *digests,
            metrics["trained_on"],
            metrics["left_out"],
            threshold,
        ]
    return identity


def _write(folder: Path, model: Model, scores: Scores, identity: Any) -> None:
    data = next(iter(scores.metrics.values()))["computed_on"]["data"]
    write_json(folder / MARKER, {"data": data, **scores.metrics, "identity": identity})
    header: Sequence[str]
    if section := scores.sections.get("pairs"):
        name, header, rows = "pairs.csv", _PAIR_COLUMNS, section.rows()
    else:
        header = _QUERY_COLUMNS if "retrieval" in scores.sections else _IMAGE_COLUMNS
        name, rows = "images.csv", _image_rows(scores)
    write_csv(folder / name, header, ([r.get(key, "") for key in header] for r in rows))
    for kind, section in scores.sections.items():
        for name, sheet in section.sheets.items():
            sheet.draw(folder / name, model.run.format)
        _draw(folder, kind, section)


def _image_rows(scores: Scores) -> Iterator[Row]:
    for kind, section in scores.sections.items():
        yield from (row | {"scored_as": kind} for row in section.rows())
    for source, rows, reason in scores.left_out:
        note = {"scored_as": f"left out: {reason}"}
        yield from (described(source, row) | note for row in rows.tolist())


def _draw(folder: Path, kind: str, section: Section) -> None:
    metrics = section.metrics
    if cloud := section.cloud:
        title = f"{len(cloud.classes)} of {metrics['classes']:,} {kind} classes"
        draw_features(folder / f"features-{kind}.png", {title: cloud})
    if metrics.get("most_confused"):
        plots.draw_confusions(folder / "confused.png", metrics["most_confused"])
    if 0 < len(metrics.get("confusion", ())) <= _MATRIX_CLASSES:
        plots.draw_confusion_matrix(folder / "confusion.png", metrics["confusion"])
    if "cmc" in metrics:
        title = f"CMC: rank-1 {metrics['rank1']:.1%}, mAP {metrics['map']:.1%}"
        plots.draw_cmc(folder / "cmc.png", metrics["cmc"], title)
    if "roc" in metrics:
        curve = {f"area {metrics['auc']:.4f}, EER {metrics['eer']:.2%}": metrics["roc"]}
        plots.draw_roc(folder / "roc.png", curve, lowest_far=metrics["lowest_far"])
        lines = {}
        if held := metrics.get("calibrated"):
            lines["the threshold"] = held["threshold"]
        for point in metrics["tar_at_far"]:
            if point["tar"] is not None:
                lines[f"FAR {point['far']:g} on these pairs"] = point["threshold"]
        plots.draw_similarities(
            folder / "similarities.png", metrics["histogram"], lines
        )
