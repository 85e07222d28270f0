"""Taking up a run again: the same job, but perhaps longer, or in another place."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from caffe.proto import caffe_pb2
from centerloss import upgrade
from centerloss.data.dataset import Dataset
from centerloss.errors import Error
from centerloss.nets import loading
from centerloss.nets.body import build_body
from centerloss.nets.builder import point_solver
from centerloss.recipe import Recipe
from centerloss.run import Run
from centerloss.training.freezing import FEATURES
from centerloss.training.sets import Sets
from centerloss.training.start import body_of

_MAY_CHANGE = ("steps", "patience", "check_every")


def check_same_job(run: Run, data: Dataset, settings: Mapping[str, Any]) -> Recipe:
    """Return the run's recipe with `settings`, which may not change a step."""
    stored = run.own_recipe.to_json()
    if not run.was_started_on(data):
        raise Error(f"{run.path} was started on other data than {data.path}")
    wanted = Recipe.create(**stored | dict(settings))
    for name, value in wanted.to_json().items():
        if name not in _MAY_CHANGE and value != stored[name]:
            raise Error(
                f"{run.path} was started with {name} {stored[name]}, not {value}; "
                "resume without that setting, or fine-tune into a new folder with "
                f"`--weights {run.path}`"
            )
    if callable(wanted.backbone) and build_body(wanted, run.format) != body_of(run):
        raise Error(f"{run.path} was started with another backbone function")
    return wanted


def resume_run(run: Run, data: Dataset, settings: Mapping[str, Any]) -> Run:
    wanted = check_same_job(run, data, settings)
    changes = {name: getattr(wanted, name) for name in _MAY_CHANGE}
    steps = changes["steps"] = wanted.steps or run.own_recipe.steps
    if steps != run.own_recipe.steps and steps < (
        done := max(run.solver_states(), default=0)
    ):
        raise Error(f"{run.path} is already at step {done}, past {steps}")
    return replace(run, recipe=replace(run.own_recipe, **changes))


def point_files(run: Run, sets: Sets) -> Any:
    """Make Caffe's files name the folders as they now lie, and return the solver's."""
    train = run.path / FEATURES if run.own_recipe.caches_features else sets.train
    for name, data in (("train", train), ("test", sets.for_caffe)):
        path = run.path / f"{name}.prototxt"
        if data is not None and path.exists():
            net = loading.read_prototxt(path, caffe_pb2.NetParameter())
            upgrade.reader(net).source = loading.path_text(Path(data))
            _update(path, net)
    path = run.path / "solver.prototxt"
    solver = loading.read_prototxt(path, caffe_pb2.SolverParameter())
    point_solver(solver, run.path)
    solver.max_iter = max([run.own_recipe.steps, *run.solver_states()])
    _update(path, solver)
    return solver


def _update(path: Path, message: Any) -> None:
    if loading.read_prototxt(path, type(message)()) != message:
        loading.write_prototxt(path, message)
