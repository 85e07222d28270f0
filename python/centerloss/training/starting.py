"""Setting up a new run's folder: its data, its prototxts and its starting weights."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat
from centerloss.data.seen import Seen, same_classes, shared_numbers
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.nets import loading
from centerloss.nets.body import Body, build_body
from centerloss.nets.builder import Design, input_scale
from centerloss.nets.pretrained import copy_weights, read_pretrained
from centerloss.nets.weights import read_weights
from centerloss.recipe import CUSTOM, Recipe
from centerloss.report import log
from centerloss.run import CENTERS, CLASSIFIER, SEEN, Run, is_run
from centerloss.training.sets import Sets

_INITIAL = "initial.caffemodel"
_SHAPE_OF_NET = ("backbone", "width", "feature_width", "last_stride", "neck")
_MANY_CLASSES, _SUGGESTED_SAMPLE = 40_000, 8192


def choose_recipe(settings: Mapping[str, Any], format: ImageFormat | None) -> Recipe:
    """Fill in the defaults. Fine-tuning a run takes that run's shape of net."""
    implied: dict[str, Any] = {"backbone": "mlp"} if format and format.is_vector else {}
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
    folder: Path,
    recipe: Recipe,
    sets: Sets,
    said: bool | None,
    replicas: int,
    gpu: bool,
) -> None:
    """Write a new run's files into the empty `folder`.

    `said` is the caller's word on whether the parent's classes are the data's.
    """
    sets.train.check_trainable()
    parent, given = parent_run(recipe.weights), sets
    body = _body(recipe, parent, sets.train.format)
    sets = sets.split(recipe, folder) if recipe.hold_out else sets
    train, recipe = sets.train, recipe.sized_for(len(sets.train), replicas)
    same = bool(parent) and _same_classes(parent, train, said)
    if parent and parent.format.channels == train.format.channels:
        # The parent's tables fit its features, and those its preprocessing.
        train = replace(train, mean=parent.mean, std=1 / parent.scale)
    design = Design(recipe, body, train)
    prototxts = design.prototxts(sets.for_caffe, gpu)
    if recipe.weights != "none":
        loading.save_weights(_starting_net(design, parent, same), folder / _INITIAL)
        prototxts.solver.weights.append(_INITIAL)
    prototxts.write(folder)
    recipe.write(folder / "recipe.toml")
    run = Run(
        *(folder, train.classes, train.format, train.mean, input_scale(train.std)),
        *(body.input, design.feature, design.tables, recipe),
        data=given.train.digest,
        watched=given.watched_paths(folder),
    )
    sets.related_to(_with_history(run, sets.train, parent, same), said).save()
    many = CLASSIFIER in run.tables and len(run.classes) >= _MANY_CLASSES
    if many and not recipe.sampled_classes:
        log.warning(
            "scoring all %s classes in each step is slow; --sampled-classes %d is "
            "many times faster",
            *(f"{len(run.classes):,}", _SUGGESTED_SAMPLE),
        )


def _same_classes(parent: Run | None, train: Dataset, said: bool | None) -> bool:
    assert parent
    return same_classes(
        parent.classes, parent.seen(), train.source(), parent.format, said
    )


def _with_history(run: Run, train: Dataset, parent: Run | None, same: bool) -> Run:
    """Record what the weights will have seen: `train`, and what they saw before."""
    start = run.own_recipe.weights
    if start != "none":
        parent = parent or Run.owning(start)
    before = parent.seen() if parent else None
    Seen.of(train, before, same).save(run.path / SEEN)
    known = start == "none" or bool(parent and parent.history_known and before)
    earlier = parent.trained_classes.difference(train.classes) if parent else set()
    if not same:  # Its numbers would be read as the new list's.
        earlier.difference_update(shared_numbers(earlier, earlier))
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


def _starting_net(design: Design, parent: Run | None, same: bool) -> Any:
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
    if parent and same and not fresh and body_of(parent) == design.body:
        _carry_rows(parent, path, design, net)
    return net


def _carry_rows(parent: Run, weights: Path, design: Design, net: Any) -> None:
    """Copy the rows of the classes that both runs have, matched by name."""
    train = design.train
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
