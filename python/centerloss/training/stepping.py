"""Driving Caffe's solver, with progress, curves and snapshots."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from caffe._caffe import has_bfloat16
from caffe.proto import caffe_pb2
from centerloss.errors import Error, NotFinite
from centerloss.files import REPLACEMENT
from centerloss.nets import frozen, loading
from centerloss.nets.weights import copy_with
from centerloss.recipe import MIN_STEPS
from centerloss.report import log, progress
from centerloss.run import INITIAL, Run, weights_of
from centerloss.training.sets import Sets
from centerloss.training.watching import Callback, History, Monitor

_LOG = "caffe.log"
_KEPT_SNAPSHOTS = 2
_CURVE_POINTS = 300


class Diverged(Error):
    """The loss or its gradient stopped being finite."""

    def __init__(self, what: str, advice: str = "") -> None:
        super().__init__(
            f"{what}. Try a smaller --rate or --lambda, or a longer --warmup{advice}"
        )
        self.what = what


def follow(world: Any) -> None:
    """What the ranks but 0 do: step along, if there is anything to train."""
    if plan := world.broadcast(None):
        *files, every = plan
        with loading.caffe_log():
            solver = _make_solver(world, *files)
            with world.interruptible(solver):
                while world.broadcast(None):
                    solver.step(_next_check(solver, every) - solver.iter)


def _next_check(solver: Any, every: int) -> int:
    return int(min((solver.iter // every + 1) * every, solver.param.max_iter))


def _make_solver(world: Any, serialized: bytes, state: Path | None) -> Any:
    """The run's solver, but with testing and snapshots left to `Leader`."""
    settings = caffe_pb2.SolverParameter.FromString(serialized)
    weights = settings.weights[0] if settings.weights and not state else None
    for name in ("snapshot", "weights", "test_net", "test_iter", "test_interval"):
        settings.ClearField(name)
    settings.snapshot_after_train = False  # So Caffe leaves the folder's lock to us.
    frozen.look_in(Path(settings.train_net).parent)
    with loading.as_file(settings) as path:
        solver = world.solver(path, weights=weights, snapshot=state)
    solver.net.share_memory(keep=[])  # Only the losses are read.
    return solver


@dataclass(frozen=True)
class Observers:
    """How a caller follows a run. None of it changes a step."""

    snapshot_seconds: float
    events: Callable[..., Any] | None  # Makes TensorBoard's writer.
    callback: Callback | None


class Leader:
    """Rank 0's loop: it steps, and it alone records, watches and snapshots."""

    def __init__(self, run: Run, sets: Sets, observers: Observers, gpu: bool) -> None:
        self.run, self.recipe, self.gpu = run, run.own_recipe, gpu
        self.seconds = observers.snapshot_seconds
        self.name = run.path.name
        if self.name == REPLACEMENT:
            self.name = f"{run.path.parent.name}/{REPLACEMENT}"
        self.states = run.solver_states()
        self.start = max(self.states, default=0)
        run.folder.claim(_LOG, run.model.name)
        self._recent: list[list[float]] = []  # The losses since their last point.
        self.history = History(run, self.start, observers.events)
        self.monitor = Monitor(run, sets.watched, self.history, observers.callback, gpu)

    def lead(self, world: Any, settings: Any) -> None:
        self.steps, run = settings.max_iter, self.run
        ended = self.monitor.is_out_of_patience and run.trained_steps >= self.start
        if run.model.is_file() and (ended or run.trained_steps >= self.steps):
            log.info("%s is already trained", self.name)
            world.broadcast(None)
            return
        doing = f"resuming at step {self.start}" if self.start else self.recipe
        log.info("%s: %s", self.name, doing)
        if self.recipe.precision == "bf16" and not has_bfloat16():
            log.warning("this device has no bfloat16 instructions, so float32 is used")
        settings.solver_mode = settings.GPU if self.gpu else settings.CPU
        (self.run.path / loading.SNAPSHOTS).mkdir(exist_ok=True)
        plan = settings.SerializeToString(), self.states.get(self.start)
        world.broadcast((*plan, self.recipe.steps_between_checks))
        with loading.caffe_log(self.run.path / _LOG), self.history:
            self.solver = _make_solver(world, *plan)
            with world.interruptible(self.solver):
                self._train(world)
        self._save(run.model)
        replace(self.monitor.run, trained_steps=self.solver.iter).save()
        self._warn_if_little_was_learned()
        self.monitor.warn_if_the_start_is_best()

    def _save(self, path: Path) -> None:
        if not self.recipe.caches_features:
            loading.save_weights(self.solver.net, path)
            return
        params = self.solver.net.params.items()
        head = {
            name: dict(enumerate(b.read() for b in blobs)) for name, blobs in params
        }
        copy_with(self.run.path / INITIAL, path, head)

    def _train(self, world: Any) -> None:
        solver, stop = self.solver, False
        self._losses = {o.top: solver.net.blobs[o.top] for o in self.recipe.objectives}
        try:
            if not solver.iter and self.recipe.weights != "none":
                stop = self.monitor.check(0, self._save)
            self._due = time.monotonic() + self.seconds
            with progress(self.name, self.steps, "step", solver.iter) as bar:
                while world.broadcast(solver.iter < self.steps and not stop):
                    end = _next_check(solver, self.recipe.steps_between_checks)
                    while solver.iter < end:
                        self._step(bar, end)
                    stop = self.monitor.check(solver.iter, self._save)
            self._snapshot()
        except KeyboardInterrupt:
            self._snapshot()
            log.warning(
                "%s: stopped and saved at step %d; --resume goes on from there",
                *(self.name, self.solver.iter),
            )
            raise
        except (caffe.Diverged, NotFinite) as error:
            self.history.save()
            what = f"{self.name} diverged at step {self.solver.iter}"
            raise Diverged(what, ", with --overwrite") from error

    def _step(self, bar: Any, next_check: int) -> None:
        # Before the step, so that a snapshot never lacks the check of its own step.
        if (began := time.monotonic()) >= self._due and self.solver.iter > self.start:
            self._snapshot()
            # A model that is slow to write must not eat the run's time.
            now = time.monotonic()
            self._due = now + max(self.seconds, 20 * (now - began))
        self.solver.step(1)
        step = self.solver.iter
        self._recent.append([float(blob.read()) for blob in self._losses.values()])
        window = min(math.ceil(self.steps / _CURVE_POINTS), 100)
        if step == next_check or step % window == 0:
            for name, mean in zip(self._losses, np.mean(self._recent, 0), strict=True):
                self.history.add(name, step, mean)
            self._recent.clear()
            latest = self.history.latest().items()
            text = ", ".join(f"{k.removesuffix('_loss')} {v:.3g}" for k, v in latest)
            bar.set_postfix_str(text, refresh=False)
        bar.update()

    def _snapshot(self) -> None:
        self.solver.snapshot()  # First, since mpirun's kill may be a second away.
        folder, states = self.run.folder, self.run.solver_states()
        files = {step: (state, weights_of(state)) for step, state in states.items()}
        if self.recipe.caches_features:  # So that it serves as a model.
            self._save(weights_of(states[self.solver.iter]))
        # Snapshots that were there before, from `caffe train`, are left alone.
        new = (file for step in files.keys() - self.states for file in files[step])
        folder.record(*new)
        old = list(files.values())[:-_KEPT_SNAPSHOTS]
        folder.remove(*(file for pair in old for file in pair))
        self.history.save()

    def _warn_if_little_was_learned(self) -> None:
        classes = len(self.run.classes)
        classes = min(self.recipe.sampled_classes or classes, classes)
        for objective in (
            self.recipe.objectives if self.solver.iter >= MIN_STEPS else ()
        ):
            losses, chance = self.history[objective.top], objective.guessing(classes)
            if chance and losses and losses[-1][1] > 0.8 * chance:
                log.warning(
                    "%s has learned little: its %s loss is %.2f, and guessing gives "
                    "%.2f. Try more --steps, a smaller --lambda or another --rate",
                    *(self.name, objective.name, losses[-1][1], chance),
                )
