"""Driving Caffe's solver, with progress, curves and snapshots."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from caffe._caffe import has_bfloat16
from caffe.proto import caffe_pb2
from centerloss.errors import Error
from centerloss.files import REPLACEMENT
from centerloss.nets import loading
from centerloss.recipe import MIN_STEPS
from centerloss.report import log, progress
from centerloss.run import Run, weights_of
from centerloss.training.starting import Sets
from centerloss.training.watching import History, Watch

_LOG = "caffe.log"
_KEPT_SNAPSHOTS = 2
_CURVE_POINTS = 300
_CHECKS = 10  # Of the watched sets, in one run.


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
        with loading.caffe_log():
            world.solve(_make_solver(world, *plan))


def _make_solver(world: Any, serialized: bytes, state: Path | None) -> Any:
    """The run's solver, but with testing and snapshots left to `Leader`."""
    settings = caffe_pb2.SolverParameter.FromString(serialized)
    weights = settings.weights[0] if settings.weights and not state else None
    for name in ("snapshot", "weights", "test_net", "test_iter", "test_interval"):
        settings.ClearField(name)
    settings.snapshot_after_train = False  # So Caffe leaves the folder's lock to us.
    with loading.as_file(settings) as path:
        solver = world.solver(path, weights=weights, snapshot=state)
    solver.net.share_memory(keep=[])  # Only the losses are read.
    return solver


class Leader:
    """Rank 0's loop: it steps, and it alone records, watches and snapshots."""

    def __init__(
        self, run: Run, sets: Sets, seconds: float, events: Callable[..., Any] | None
    ) -> None:
        self.run, self.seconds, self.recipe = run, seconds, run.own_recipe
        self.name = run.path.name
        if self.name == REPLACEMENT:
            self.name = f"{run.path.parent.name}/{REPLACEMENT}"
        self.states = run.solver_states()
        self.start = max(self.states, default=0)
        run.folder.claim(_LOG, run.model.name)
        watches = (Watch(run, part, data) for part, data in sets.watched.items())
        self.watches = [watch for watch in watches if len(watch.sample)]
        self.history = History(run, self.start, events)

    def lead(self, world: Any, settings: Any, gpu: bool) -> None:
        doing = f"resuming at step {self.start}" if self.start else self.recipe
        log.info("%s: %s", self.name, doing)
        if self.recipe.precision == "bf16" and not has_bfloat16():
            log.warning("this device has no bfloat16 instructions, so float32 is used")
        self.gpu, self.steps = gpu, settings.max_iter
        settings.solver_mode = settings.GPU if gpu else settings.CPU
        (self.run.path / loading.SNAPSHOTS).mkdir(exist_ok=True)
        plan = settings.SerializeToString(), self.states.get(self.start)
        world.broadcast(plan)
        with loading.caffe_log(self.run.path / _LOG), self.history:
            self.solver = _make_solver(world, *plan)
            with world.interruptible(self.solver):
                self._train()
        loading.save_weights(self.solver.net, self.run.model)
        replace(self.run, trained_steps=self.solver.iter).save()
        self._warn_if_little_was_learned()

    def _train(self) -> None:
        try:
            self._step_to_the_end()
            self._snapshot()
        except KeyboardInterrupt:
            self._snapshot()
            log.warning(
                "%s: stopped and saved at step %d; --resume goes on from there",
                *(self.name, self.solver.iter),
            )
            raise
        except (caffe.Error, Error) as error:
            if not any(sign in str(error) for sign in ("diverged", "not finite")):
                raise
            self.history.save()
            what = f"{self.name} diverged at step {self.solver.iter}"
            raise Diverged(what, ", with --overwrite") from error

    def _step_to_the_end(self) -> None:
        solver, steps = self.solver, self.steps
        losses = {o.top: solver.net.blobs[o.top] for o in self.recipe.objectives}
        window, recent = min(math.ceil(steps / _CURVE_POINTS), 100), []
        due = time.monotonic() + self.seconds
        with progress(self.name, steps, "step", solver.iter) as bar:
            while solver.iter < steps:
                solver.step(1)
                recent.append([float(blob.read()) for blob in losses.values()])
                last = solver.iter == steps
                if last or solver.iter % window == 0:
                    for name, mean in zip(losses, np.mean(recent, 0), strict=True):
                        self.history.add(name, solver.iter, mean)
                    recent.clear()
                    bar.set_postfix_str(self.history.latest(), refresh=False)
                if last or solver.iter % math.ceil(steps / _CHECKS) == 0:
                    for watch in self.watches:
                        self.run = watch.check(self.run, solver, self.history, self.gpu)
                if time.monotonic() >= due:
                    began = time.monotonic()
                    self._snapshot()
                    # A model that is slow to write must not eat the run's time.
                    now = time.monotonic()
                    due = now + max(self.seconds, 20 * (now - began))
                bar.update()

    def _snapshot(self) -> None:
        self.solver.snapshot()  # First, since mpirun's kill may be a second away.
        folder, states = self.run.folder, self.run.solver_states()
        files = {step: (state, weights_of(state)) for step, state in states.items()}
        # Snapshots that were there before, from `caffe train`, are left alone.
        new = (file for step in files.keys() - self.states for file in files[step])
        folder.record(*new)
        old = list(files.values())[:-_KEPT_SNAPSHOTS]
        folder.remove(*(file for pair in old for file in pair))
        self.history.save()

    def _warn_if_little_was_learned(self) -> None:
        classes = len(self.run.classes)
        classes = min(self.recipe.sampled_classes or classes, classes)
        for objective in self.recipe.objectives if self.steps >= MIN_STEPS else ():
            losses, chance = self.history[objective.top], objective.guessing(classes)
            if chance and losses and losses[-1][1] > 0.8 * chance:
                log.warning(
                    "%s has learned little: its %s loss is %.2f, and guessing gives "
                    "%.2f. Try more --steps, a smaller --lambda or another --rate",
                    *(self.name, objective.name, losses[-1][1], chance),
                )
