"""`train`: driving Caffe's solver, with progress, snapshots and resuming."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import caffe
import caffe.mpi
from caffe.proto import caffe_pb2
from centerloss.data.dataset import MARKER as DATASET_MARKER
from centerloss.data.dataset import Dataset
from centerloss.data.discover import find_splits
from centerloss.errors import Error
from centerloss.files import (
    PathLike,
    check_output,
    locked,
    read_json,
    write_json,
)
from centerloss.nets import loading
from centerloss.nets.builder import SNAPSHOTS, input_scale, point_solver
from centerloss.nets.head import ACCURACY, CENTER_LOSS, SOFTMAX_LOSS
from centerloss.recipe import MIN_STEPS, Recipe
from centerloss.report import log, progress
from centerloss.runs.model import Model
from centerloss.runs.run import MARKER, Run, weights_of
from centerloss.workflows.starting import choose_recipe, start_run

SNAPSHOT_SECONDS = 60.0
_KEPT_SNAPSHOTS = 2
_CURVE_POINTS = 300


def train(
    data: PathLike,
    out: PathLike,
    *,
    test: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    gpu: bool = False,
    snapshot_seconds: float = SNAPSHOT_SECONDS,
    **settings: Any,
) -> Model:
    """Train on the converted `data` into the folder `out`.

    `settings` are the fields of `Recipe`. With `resume`, a run that `out` already
    holds goes on from its last snapshot; of its settings only `steps` may change.
    Under mpirun every rank calls this, and `out` must be on a disk that all share.
    """
    with caffe.mpi.world() as world, ExitStack() as held:
        loading.use_device(gpu, world.local_rank)
        plan = None
        if world.rank == 0:
            sets = _open_data(Path(data), test)
            if resume and Path(out, MARKER).is_file():
                run = Run.open(out)
                held.enter_context(locked(run.path))
                run = _resumed(run, sets[0], settings)
            else:
                recipe = choose_recipe(settings).sized_for(len(sets[0]), world.size)
                if Path(out, MARKER).is_file() and not overwrite:
                    raise Error(f"{out} holds a run; pass --resume or --overwrite")
                inputs = [dataset.path for dataset in sets if dataset]
                check_output(Path(out), [MARKER], overwrite, inputs)
                run = start_run(Path(out), recipe, *sets, gpu)
                held.enter_context(locked(run.path))
            plan = _prepare_solver(run, sets[0], gpu)
        if plan := world.broadcast(plan):
            with loading.caffe_log(None if world.rank else run.path / "caffe.log"):
                solver_param = caffe_pb2.SolverParameter.FromString(plan[0])
                solver = _make_solver(world, solver_param, plan[1])
                if world.rank:
                    world.solve(solver)
                else:
                    _Leader(run, solver, solver_param, snapshot_seconds).train()
        world.broadcast(None)  # The other ranks wait here for the model's file.
    return Model(out, gpu=gpu)


def _open_data(data: Path, test: PathLike | None) -> tuple[Dataset, Dataset | None]:
    splits = find_splits(data)
    if splits and not splits["train"].joinpath(DATASET_MARKER).is_file():
        splits = {}  # So that the error names the folder to convert.
    training = Dataset.open(splits.get("train", data))
    if test is not None:
        return training, Dataset.open(test)
    held_out = [Dataset.open(splits[k]) for k in ("val", "test") if k in splits]
    return training, next((d for d in held_out if d.classes == training.classes), None)


def _resumed(run: Run, data: Dataset, settings: dict[str, Any]) -> Run:
    ours = (run.classes, run.format, run.mean, run.scale)
    if ours != (data.classes, data.format, data.mean, input_scale(data.std)):
        raise Error(f"{run.path} was started on other data than {data.path}")
    stored = run.own_recipe.to_json()
    wanted = Recipe.create(**(stored | settings))
    for name, value in wanted.to_json().items():
        if name != "steps" and value != stored[name]:
            raise Error(
                f"{run.path} was started with {name} {stored[name]}, not {value}; "
                "resume without that setting, or fine-tune into a new folder with "
                f"`--weights {run.path}`"
            )
    steps, done = (
        wanted.steps or run.own_recipe.steps,
        max(run.solver_states(), default=0),
    )
    if steps != run.own_recipe.steps:
        if steps < done:
            raise Error(f"{run.path} is already at step {done}, past {steps}")
        run = replace(run, recipe=replace(run.own_recipe, steps=steps))
        run.save()
    return run


def _prepare_solver(
    run: Run, data: Dataset, gpu: bool
) -> tuple[bytes, Path | None] | None:
    """The solver's settings and the state to start from; None if the run is done."""
    states = run.solver_states()
    wanted = max(run.own_recipe.steps, *states, 0)
    if run.trained_steps >= wanted and run.model.is_file():
        log.info("%s is already trained", run.path.name)
        return None
    if states:
        log.info("%s: resuming at step %d", run.path.name, max(states))
    else:
        log.info("%s: %s", run.path.name, run.own_recipe)
    # Caffe's files name each other by path, and the folders may have been moved.
    _point_data(run, data)
    path = run.path / "solver.prototxt"
    solver = loading.read_prototxt(path, caffe_pb2.SolverParameter())
    point_solver(solver, run.path)
    solver.max_iter = wanted
    solver.solver_mode = solver.GPU if gpu else solver.CPU
    loading.write_prototxt(path, solver)
    (run.path / SNAPSHOTS).mkdir(exist_ok=True)
    return solver.SerializeToString(), states.get(max(states, default=0))


def _point_data(run: Run, data: Dataset) -> None:
    old = None
    for path in filter(
        Path.exists, (run.path / f"{n}.prototxt" for n in ("train", "test"))
    ):
        net = loading.read_prototxt(path, caffe_pb2.NetParameter())
        reader = net.layer[0].data_param
        source = Path(reader.source)
        old = old or source
        if old != data.path and source.parent == old.parent:
            moved = data.path if source == old else data.path.with_name(source.name)
            if moved.exists():
                reader.source = str(moved)
                loading.write_prototxt(path, net)


def _make_solver(world: Any, settings: Any, state: Path | None) -> Any:
    """The run's solver, but with testing and snapshots left to `_Leader`."""
    driven = deepcopy(settings)
    for name in ("snapshot", "weights"):
        driven.ClearField(name)
    if driven.test_iter:
        driven.test_interval = 2**31 - 1
    weights = settings.weights[0] if settings.weights and not state else None
    with loading.as_file(driven) as path:
        return world.solver(path, weights=weights, snapshot=state)


class _Leader:
    """Rank 0's loop: it steps, and it alone records, tests and snapshots."""

    def __init__(self, run: Run, solver: Any, settings: Any, seconds: float) -> None:
        self.run, self.solver, self.settings = run, solver, settings
        self.seconds = seconds
        path = run.path / "history.json"
        names = (SOFTMAX_LOSS, CENTER_LOSS, ACCURACY)
        stored = read_json(path, *names) if path.exists() else {}
        # Each series is a list of [step, value].
        self.history: dict[str, list[list[float]]] = {
            name: [row for row in stored.get(name, []) if row[0] <= solver.iter]
            for name in names
        }

    def train(self) -> None:
        with self._explaining_stops():
            self._step_to_the_end()
            self._snapshot()
        loading.save_weights(self.solver.net, self.run.model)
        replace(self.run, trained_steps=self.solver.iter).save()
        losses, chance = self.history[SOFTMAX_LOSS], math.log(len(self.run.classes))
        if self.solver.iter >= MIN_STEPS and losses and losses[-1][1] > 0.8 * chance:
            log.warning(
                "%s has learned little: its softmax loss is %.2f, and guessing gives "
                "%.2f. Try more --steps, a smaller --lambda or another --rate",
                *(self.run.path.name, losses[-1][1], chance),
            )

    @contextmanager
    def _explaining_stops(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._snapshot()
            log.warning(
                "%s: stopped and saved at step %d; --resume goes on from there",
                *(self.run.path.name, self.solver.iter),
            )
            raise
        except caffe.Error as error:
            if "diverged" not in str(error):
                raise
            raise self._diverged() from error

    def _diverged(self) -> Error:
        return Error(
            f"{self.run.path.name} diverged at step {self.solver.iter}; start again "
            f"with --overwrite and a --rate below {self.run.own_recipe.rate:g}, or a "
            "smaller --lambda"
        )

    def _step_to_the_end(self) -> None:
        solver, steps = self.solver, self.settings.max_iter
        losses = [solver.net.blobs[name] for name in (SOFTMAX_LOSS, CENTER_LOSS)]
        window, recent = math.ceil(steps / _CURVE_POINTS), []
        window = min(window, 100)
        due = time.monotonic() + self.seconds
        with progress(self.run.path.name, steps, "step", solver.iter) as bar:
            while solver.iter < steps:
                solver.step(1)
                recent.append([float(blob.read()) for blob in losses])
                last = solver.iter == steps
                if last or solver.iter % window == 0:
                    means = np.mean(recent, axis=0).tolist()
                    if not np.isfinite(means).all():
                        raise self._diverged()
                    self.history[SOFTMAX_LOSS].append([solver.iter, means[0]])
                    self.history[CENTER_LOSS].append([solver.iter, means[1]])
                    recent.clear()
                    latest = {k: v[-1][1] for k, v in self.history.items() if v}
                    text = (f"{k.split('_')[0]} {v:.3g}" for k, v in latest.items())
                    bar.set_postfix_str(", ".join(text), refresh=False)
                if self.settings.test_iter and (
                    last or solver.iter % self.settings.test_interval == 0
                ):
                    self._test()
                if time.monotonic() >= due:
                    began = time.monotonic()
                    self._snapshot()
                    # A model that is slow to write must not eat the run's time.
                    now = time.monotonic()
                    due = now + max(self.seconds, 20 * (now - began))
                bar.update()

    def _test(self) -> None:
        net = self.solver.test_nets[0]
        net.share_with(self.solver.net)
        batches = range(self.settings.test_iter[0])
        accuracy = np.mean([float(net.forward()[ACCURACY]) for _ in batches])
        self.history[ACCURACY].append([self.solver.iter, float(accuracy)])

    def _snapshot(self) -> None:
        from centerloss.plots.curves import draw_curves

        write_json(self.run.path / "history.json", self.history)
        self.solver.snapshot()
        for state in list(self.run.solver_states().values())[:-_KEPT_SNAPSHOTS]:
            state.unlink()
            weights_of(state).unlink(missing_ok=True)
        if self.history[SOFTMAX_LOSS]:
            draw_curves(self.run.path / "curves.png", self.history)
