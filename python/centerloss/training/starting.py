"""Setting up a new run's folder: its recipe, prototxts, first weights and records."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import caffe
from centerloss.data.dataset import Dataset
from centerloss.data.seen import SEEN, Seen, same_classes, shared_numbers
from centerloss.nets import loading
from centerloss.nets.builder import Design, Prototxts
from centerloss.nets.filling import fill
from centerloss.nets.fine_tuning import frozen
from centerloss.nets.weights import Weights, sizes, write_weights
from centerloss.recipe import CUSTOM, Recipe
from centerloss.report import log
from centerloss.run import CLASSIFIER, INITIAL, Run
from centerloss.training import defaults, freezing
from centerloss.training.class_rows import carry_rows, start_at_class_means
from centerloss.training.sets import Sets
from centerloss.training.start import Start

_MANY_CLASSES, _SUGGESTED_SAMPLE = 40_000, 8192


@dataclass(frozen=True)
class Request:
    """What the caller asked for, but for the data."""

    settings: Mapping[str, Any]
    same_classes: bool | None  # The caller's word on the parent's classes.
    replicas: int
    gpu: bool


def start_run(folder: Path, request: Request, given: Sets, parent: Run | None) -> None:
    """Write a new run's files into `folder`, which holds nothing but its data."""
    given.train.check_trainable()
    same = parent is not None and same_classes(
        *(parent.classes, parent.seen(), given.train.source(), parent.format),
        request.same_classes,
    )
    recipe, sets = _with_val(request.settings, given, parent, folder)
    recipe = recipe.sized_for(len(sets.train), request.replicas)
    start = Start.open(recipe, parent, sets.train)
    if "loss_weight" not in request.settings and defaults.needs_lambda(recipe, parent):
        weight = defaults.lambda_for(recipe, start, sets.train)
        recipe = replace(recipe, loss_weight=weight)
    if recipe.freeze:
        design, prototxts = _frozen(folder, recipe, start, sets, request.gpu)
    else:
        if defaults.is_foreign(parent) and recipe.backbone == CUSTOM:
            start = start.with_batch_norm(sets.train.source())
        design = Design(recipe, start.body, start.as_input(sets.train))
        prototxts = design.prototxts(sets.for_caffe, request.gpu)
        if start.weights:
            weights = _first_weights(start, design, parent if same else None)
            write_weights(folder / INITIAL, weights)
    if start.weights:
        prototxts.solver.weights.append(INITIAL)
    prototxts.write(folder)
    recipe.write(folder / "recipe.toml")
    run = Run(
        *(folder, sets.train.classes, start.format, start.mean, start.scale),
        *(start.body.input, design.feature, design.tables, recipe),
        data=given.train.digest,
        watched=given.watched_paths(folder),
    )
    run = _with_history(run, sets.train, parent, same)
    sets.related_to(run, request.same_classes).save()
    many = CLASSIFIER in run.tables and len(run.classes) >= _MANY_CLASSES
    if many and not recipe.sampled_classes:
        log.warning(
            "scoring all %s classes in each step is slow; --sampled-classes %d is "
            "many times faster",
            *(f"{len(run.classes):,}", _SUGGESTED_SAMPLE),
        )


def _with_val(
    settings: Mapping[str, Any], sets: Sets, parent: Run | None, folder: Path
) -> tuple[Recipe, Sets]:
    """The recipe, and the sets once its share is held out."""
    recipe = defaults.choose_recipe(settings, sets.train.format, parent)
    is_open = "hold_out" not in settings and "val" not in sets.watched
    if is_open and (share := defaults.share_to_hold_out(recipe, parent, sets.train)):
        recipe = replace(recipe, hold_out=share)
        log.info(
            "holding out a tenth of the %s, to see whether training beats the "
            "starting model; --hold-out 0 trains on all",
            recipe.hold_out_by,
        )
    return recipe, sets.split(recipe, folder) if recipe.hold_out else sets


def _first_weights(start: Start, design: Design, rows_from: Run | None) -> Weights:
    caffe.set_random_seed(design.recipe.seed)
    net = loading.make_net(design.without_data(), fill=True)
    # Rows mean something only for the classes, and on the feature, that they were for.
    tables = [table.layer for table in design.tables.values()]
    for name, blobs in net.params.items():
        if name not in tables and sizes(blobs) == sizes(start.weights.get(name, [])):
            fill(blobs, start.weights[name])
    if start.is_parents or design.recipe.freeze:
        carried = carry_rows(rows_from, design, net) if rows_from else []
        start_at_class_means(start, design, net, carried)
    return {name: [blob.read() for blob in blobs] for name, blobs in net.params.items()}


def _frozen(
    folder: Path, recipe: Recipe, start: Start, sets: Sets, gpu: bool
) -> tuple[Design, Prototxts]:
    """The solver's net has the frozen layers only if augmentation needs them."""
    features = freezing.write_features(start, sets.train, folder)
    head, images = (
        freezing.linear_head(start.body, features),
        start.as_input(sets.train),
    )
    alone = Design(replace(recipe, augment=()), head.body, head.as_input(features))
    names = {layer.name for layer in start.body.layers}
    kept = {name: blobs for name, blobs in start.weights.items() if name in names}
    write_weights(folder / INITIAL, kept | _first_weights(head, alone, None))
    if recipe.caches_features:
        prototxts = alone.prototxts(None, gpu)
    else:
        shutil.rmtree(features.path)
        body = freezing.joined(frozen(start.body, start.weights), head.body)
        prototxts = Design(recipe, body, images).prototxts(sets.for_caffe, gpu)
    # Not marked as frozen, so that a later run can train it.
    design = Design(recipe, freezing.joined(start.body, head.body), images)
    return design, replace(prototxts, deploy=design.prototxts(None, gpu).deploy)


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
