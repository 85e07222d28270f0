"""`train`: from converted data to a run's folder, on one process or on MPI ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import caffe
import caffe.mpi
from centerloss.errors import Error
from centerloss.files import (
    PathLike,
    check_output,
    locked,
    move_in,
    own_files,
    written,
)
from centerloss.inference.model import Model
from centerloss.nets import loading
from centerloss.recipe import Recipe, with_recipe
from centerloss.report import log
from centerloss.run import KIND, MARKER, Run, has_weights, snapshots_in
from centerloss.training.in_place import REPLACEMENT, discard
from centerloss.training.resuming import point_files, resume_run
from centerloss.training.starting import Sets, choose_recipe, start_run
from centerloss.training.stepping import Diverged, Leader, follow
from centerloss.training.watching import event_writer

SNAPSHOT_SECONDS = 60.0


def train(
    data: PathLike,
    out: PathLike,
    *,
    recipe: Recipe | PathLike | None = None,
    val: PathLike | None = None,
    test: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    gpu: bool = False,
    tensorboard: bool = False,
    snapshot_seconds: float = SNAPSHOT_SECONDS,
    **settings: Any,
) -> Model:
    """Train on the converted `data` into the folder `out`.

    `settings` are the fields of `Recipe`, and overrule those of `recipe`, which may be
    a TOML file. With `resume`, a run that `out` already holds goes on from its last
    snapshot; of its settings only `steps` may change. Under mpirun every rank calls
    this, and `out` must be on a disk that all share.
    """
    with caffe.mpi.world() as world, loading.device(gpu, world.local_rank):
        if world.rank:
            follow(world)
        else:
            events = event_writer() if tensorboard else None
            settings = with_recipe(recipe, settings)
            given = Sets.open(data, val=val, test=test)
            options = resume, overwrite, world.size, gpu
            with _run_in(Path(out), given, settings, *options) as run:
                sets = given.of(run)
                solver = point_files(run, sets)
                if run.trained_steps >= solver.max_iter and run.model.is_file():
                    log.info("%s is already trained", run.path.name)
                    world.broadcast(None)
                else:
                    Leader(run, sets, snapshot_seconds, events).lead(world, solver, gpu)
        world.broadcast(None)  # The other ranks wait here for the model's file.
    return Model(out, gpu=gpu)


@contextmanager
def _run_in(
    out: Path,
    sets: Sets,
    settings: dict[str, Any],
    resume: bool,
    overwrite: bool,
    replicas: int,
    gpu: bool,
) -> Iterator[Run]:
    """Yield the run to train, locked. One that replaces a model moves in afterwards."""
    out, existed = out.resolve(), out.exists()
    holds_run = (out / MARKER).is_file() and own_files(out, KIND) is not None
    if holds_run and not (resume or overwrite):
        raise Error(f"{out} holds a run; pass --resume or --overwrite")
    if resume := resume and holds_run:
        replaces = (out / REPLACEMENT / MARKER).is_file()
    else:
        recipe = choose_recipe(settings, sets.train.format)
        inputs = [data.path for data in (sets.train, *sets.watched.values())]
        check_output(out, KIND, overwrite, inputs)
        replaces = holds_run and has_weights(out)
    folder = out / REPLACEMENT if replaces else out
    with ExitStack() as held:
        if replaces:
            held.enter_context(locked(out))
        if not resume:
            _adopt_snapshots(folder)
            start_run(folder, recipe, sets, replicas, gpu)
        held.enter_context(locked(folder))
        run = resume_run(Run.open(folder), sets.train, settings if resume else {})
        try:
            yield run
        except (Error, caffe.Error) as error:
            # A diverged run's curves are worth keeping, if no model is behind them.
            diverged = isinstance(error, Diverged)
            if replaces if diverged else not (resume or has_weights(folder)):
                discard(folder, KIND, keep_folder=existed and not replaces)
            raise
        if replaces:
            _adopt_snapshots(out)
            move_in(folder, out, KIND)
            run = Run.open(out)
            point_files(run, sets.of(run))


def _adopt_snapshots(folder: Path) -> None:
    """Those that `caffe train` wrote would pass as the snapshots of the next run."""
    if own_files(folder, KIND) is not None:
        written(folder, KIND, *snapshots_in(folder))
