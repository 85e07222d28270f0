"""Setting up a new run's folder: its prototxts and its starting weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import caffe
from centerloss.data.dataset import Dataset
from centerloss.errors import Error
from centerloss.files import whole_folder
from centerloss.nets import loading
from centerloss.nets.builder import build_prototxts, input_scale, point_solver
from centerloss.nets.head import CENTER_LOSS, CLASSIFIER, feature_layer
from centerloss.nets.pretrained import copy_weights, read_weights
from centerloss.recipe import Recipe
from centerloss.report import log
from centerloss.runs.model import Model
from centerloss.runs.run import MARKER, Run, Table

_INITIAL = "initial.caffemodel"


def choose_recipe(settings: dict[str, Any]) -> Recipe:
    """Fill in the defaults. Fine-tuning a run takes that run's shape of net."""
    inherited: dict[str, Any] = {}
    if Path(settings.get("weights", Recipe.weights), MARKER).is_file():
        parent = Run.open(settings["weights"]).recipe
        names = ("backbone", "width", "feature_width")
        inherited = {name: getattr(parent, name) for name in names}
    recipe = Recipe.create(**(inherited | settings))
    if recipe.backbone == "custom":
        raise Error("pass the function that builds the custom backbone as `backbone`")
    return recipe


def start_run(
    out: Path, recipe: Recipe, train: Dataset, test: Dataset | None, gpu: bool
) -> Run:
    prototxts = build_prototxts(recipe, train, test, gpu)
    scale = input_scale(train.std)
    with whole_folder(out) as stage:
        if recipe.weights != "none":
            net = _starting_net(prototxts.deploy, recipe, train)
            loading.save_weights(net, stage / _INITIAL)
            prototxts.solver.weights.append(_INITIAL)
        prototxts.write(stage)
        point_solver(prototxts.solver, out.resolve())
        loading.write_prototxt(stage / "solver.prototxt", prototxts.solver)
        feature = feature_layer(prototxts.deploy)[1]
        tables = {
            "classifier": Table(CLASSIFIER, feature, "dot", bias=1),
            "centers": Table(CENTER_LOSS, feature, "distance"),
        }
        about = train.classes, train.format, train.mean, scale
        run = Run(stage, *about, feature=feature, tables=tables, recipe=recipe)
        run.save()
    return replace(run, path=out.resolve())


def _starting_net(deploy: Any, recipe: Recipe, train: Dataset) -> Any:
    caffe.set_random_seed(recipe.seed)
    net = loading.make_net(loading.with_centers(deploy), fill=True)
    if not Path(recipe.weights, MARKER).is_file():
        weights = read_weights(recipe.weights, train.format.channels)
        copy_weights(weights, net, recipe.weights)
        return net
    parent = Model(recipe.weights)
    weights = {k: [blob.read() for blob in v] for k, v in parent.net.params.items()}
    fresh = copy_weights(weights, net, recipe.weights)
    # The head's rows go by class name, and mean something only on the same feature.
    old_rows = {name: row for row, name in enumerate(parent.classes)}
    shared = {i: old_rows[n] for i, n in enumerate(train.classes) if n in old_rows}
    if not fresh and parent.feature_width == net.params[CENTER_LOSS][0].shape[1]:
        for layer in (CLASSIFIER, CENTER_LOSS):
            for blob, old in zip(net.params[layer], weights[layer], strict=True):
                blob.data[list(shared)] = old[list(shared.values())]
        log.info(
            "%d of %d classes keep their centers from %s",
            *(len(shared), len(train.classes), recipe.weights),
        )
    return net
