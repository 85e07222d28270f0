"""Setting up a new run's folder: its data, its prototxts and its starting weights."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from centerloss.data.dataset import Dataset, find_datasets
from centerloss.data.images import ImageFormat
from centerloss.data.seen import Seen
from centerloss.data.writer import write_parts
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.nets import loading
from centerloss.nets.backbones import Body, build_body
from centerloss.nets.builder import Design, input_scale
from centerloss.nets.pretrained import copy_weights, read_pretrained
from centerloss.nets.weights import read_weights
from centerloss.recipe import CUSTOM, Recipe
from centerloss.report import log
from centerloss.run import CENTERS, CLASSIFIER, SEEN, Run, is_run

_INITIAL = "initial.caffemodel"
_SPLIT = "data"  # The run's subfolder for the two parts that `hold_out` makes.
_SHAPE_OF_NET = ("backbone", "width", "feature_width", "last_stride", "neck")
_MANY_CLASSES, _SUGGESTED_SAMPLE = 40_000, 8192


@dataclass(frozen=True)
class Sets:
    """What a run trains on, and the "val" and "test" sets that it draws curves of."""

    train: Dataset
    watched: dict[str, Dataset]

    @classmethod
    def open(cls, data: PathLike, **others: PathLike | None) -> "Sets":
        parts = find_datasets(data)
        train = parts.get("train") or parts.get("all")
        if train is None:
            raise Error(f"{data} has no train part, only {', '.join(parts)}")
        watched = {"val": parts["val"]} if "val" in parts else {}
        if not watched and "test" in parts and parts["test"].classes == train.classes:
            watched["test"] = parts["test"]
        watched |= {k: Dataset.open(v) for k, v in others.items() if v is not None}
        for other in watched.values():
            if other.format != train.format:
                raise Error(f"convert {other.path} with `--like {train.path}`")
        return cls(train, watched)

    def of(self, run: Run) -> "Sets":
        """The sets of a run that was started on these."""
        sets = self._split_in(run.path) if run.own_recipe.hold_out else self
        watched = dict(sets.watched)
        for part in run.watched.keys() - watched.keys():
            with suppress(Error):  # If it is gone, so is its curve.
                watched[part] = Dataset.open(run.watched[part])
        return Sets(sets.train, watched)

    def split(self, recipe: Recipe, folder: Path) -> "Sets":
        if "val" in self.watched:
            raise Error(f"there is a val part already: {self.watched['val'].path}")
        kept, held = self.train.source().hold_out(recipe.hold_out, recipe.hold_out_by)
        write_parts({"train": kept, "val": held}, folder / _SPLIT, self.train.format)
        return self._split_in(folder)

    def _split_in(self, folder: Path) -> "Sets":
        parts = find_datasets(folder / _SPLIT)
        return Sets(parts["train"], {"val": parts["val"], **self.watched})

    @property
    def for_caffe(self) -> Dataset | None:
        """What `caffe train` can test on, which must have the trained classes."""
        same = (d for d in self.watched.values() if d.classes == self.train.classes)
        return next(same, None)


def choose_recipe(settings: Mapping[str, Any], format: ImageFormat) -> Recipe:
    """Fill in the defaults. Fine-tuning a run takes that run's shape of net."""
    implied: dict[str, Any] = {"backbone": "mlp"} if format.is_vector else {}
    if parent := parent_run(settings.get("weights")):
        implied["backbone"] = CUSTOM
        if parent.recipe:
            implied = {name: getattr(parent.recipe, name) for name in _SHAPE_OF_NET}
    return Recipe.create(**implied | dict(settings))


def parent_run(weights: PathLike | None) -> Run | None:
    """The run that the setting `weights` names, if it names one."""
    named = weights not in (None, "none") and is_run(str(weights))
    return Run.open(str(weights)) if named else None


def start_run(
    folder: Path, recipe: Recipe, sets: Sets, replicas: int, gpu: bool
) -> None:
    """Write a new run's files into the empty `folder`."""
    parent, given = parent_run(recipe.weights), sets
    body = _body(recipe, parent, sets.train.format)
    sets = sets.split(recipe, folder) if recipe.hold_out else sets
    train, recipe = sets.train, recipe.sized_for(len(sets.train), replicas)
    if max(train.counts) < 2:
        raise Error(
            f"each of the {len(train.classes):,} classes of {given.train.path} has one "
            "image, so there is nothing to learn about a class. If those are not the "
            "classes that you meant, convert with --label-column or --pattern"
        )
    if parent and parent.format.channels == train.format.channels:
        # The parent's tables fit its features, and those its preprocessing.
        train = replace(train, mean=parent.mean, std=1 / parent.scale)
    design = Design(recipe, body, train)
    prototxts = design.prototxts(sets.for_caffe, gpu)
    if recipe.weights != "none":
        loading.save_weights(_starting_net(design, parent), folder / _INITIAL)
        prototxts.solver.weights.append(_INITIAL)
    prototxts.write(folder)
    recipe.write(folder / "recipe.toml")
    run = Run(
        *(folder, train.classes, train.format, train.mean, input_scale(train.std)),
        *(body.input, design.feature, design.tables, recipe),
        data=given.train.digest,
        watched={part: str(data.path) for part, data in given.watched.items()},
    )
    _with_history(run, sets.train, parent).save()
    many = CLASSIFIER in run.tables and len(run.classes) >= _MANY_CLASSES
    if many and not recipe.sampled_classes:
        log.warning(
            "scoring all %s classes in each step is slow; --sampled-classes %d is "
            "many times faster",
            *(f"{len(run.classes):,}", _SUGGESTED_SAMPLE),
        )


def _with_history(run: Run, train: Dataset, parent: Run | None) -> Run:
    """Record what the weights will have seen: `train`, and what they saw before."""
    start = run.own_recipe.weights
    if start != "none":
        parent = parent or Run.owning(start)
    before = parent.seen() if parent else None
    Seen.of(train, before).save(run.path / SEEN)
    known = start == "none" or bool(parent and parent.history_known and before)
    earlier = parent.trained_classes.difference(train.classes) if parent else ()
    return replace(run, history_known=known, earlier_classes=sorted(earlier))


def body_of(run: Run) -> Body:
    """A run's net up to its neck, or to its feature if it was imported."""
    feature = run.tables[CENTERS].input if run.recipe else run.feature
    layers = loading.up_to(run.deploy(), [feature]).layer
    return Body([each for each in layers if each.type != "Input"], run.input, feature)


def _body(recipe: Recipe, parent: Run | None, format: ImageFormat) -> Body:
    if recipe.backbone != CUSTOM or parent is None:
        return build_body(recipe, format)
    if parent.format.shape != format.shape:
        raise Error(
            f"the net of {parent.path} takes images of {parent.format}, not {format}; "
            f"convert the data with `--like {parent.path}`"
        )
    return body_of(parent)


def _starting_net(design: Design, parent: Run | None) -> Any:
    recipe, train = design.recipe, design.train
    if parent:
        path = parent.weights()
        weights = read_weights(path)
    else:
        weights = read_pretrained(recipe.weights, train.format.channels)
    caffe.set_random_seed(recipe.seed)
    net = loading.make_net(design.without_data(), fill=True)
    head = [table.layer for table in design.tables.values()]
    # Rows mean something only on the feature that they were trained on.
    fresh = copy_weights(weights, net, head, recipe.weights)
    if parent and not fresh and body_of(parent) == design.body:
        _carry_rows(parent, path, design, net)
    return net


def _carry_rows(parent: Run, weights: Path, design: Design, net: Any) -> None:
    """Copy the rows of the classes that both runs have, matched by name."""
    train, seen = design.train, parent.seen()
    if seen and (reason := seen.unrelated(train.source(), train.format)):
        log.warning("every class starts fresh: %s", reason)
        return
    rows = {name: row for row, name in enumerate(parent.classes)}
    old = np.array([rows.get(name, -1) for name in train.classes])
    new, carried = np.flatnonzero(old >= 0), []
    for name, table in design.tables.items():
        theirs, blobs = parent.tables.get(name), net.params[table.layer]
        if not theirs or (theirs.scoring, theirs.input) != (table.scoring, table.input):
            continue
        vectors, bias = parent.rows(name, weights)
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
