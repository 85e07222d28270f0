"""`train`: from converted data to a run's folder, on one process or on MPI ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import caffe
import caffe.mpi
from centerloss.errors import Error
from centerloss.files import OutputFolder, PathLike
from centerloss.inference.model import Model
from centerloss.nets import loading
from centerloss.recipe import Recipe, with_recipe
from centerloss.report import log
from centerloss.run import KIND, Run, has_weights, snapshots_in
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
    loading.path_text(Path(out).resolve())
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
    with OutputFolder(out.resolve(), KIND) as folder:
        if folder.has_output and not (resume or overwrite):
            raise Error(f"{out} holds a run; pass --resume or --overwrite")
        if resume := resume and folder.has_output:
            replaces = folder.replacement.has_output
        else:
            recipe = choose_recipe(settings, sets.train.format)
            inputs = [data.path for data in (sets.train, *sets.watched.values())]
            folder.check(overwrite, inputs)
            replaces = folder.has_output and has_weights(folder.path)
        with folder.grow(replaces) as growing:
            if not resume:
                _adopt_snapshots(growing)
                with growing.stage(True, inputs) as stage:
                    start_run(stage, recipe, sets, replicas, gpu)
            run = Run.open(growing.path)
            run = resume_run(run, sets.train, settings if resume else {})
            try:
                yield run
            except (Error, caffe.Error) as error:
                # A diverged run's curves are worth keeping, if no model is behind them.
                diverged = isinstance(error, Diverged)
                if replaces if diverged else not (resume or has_weights(run.path)):
                    growing.discard()
                raise
            if replaces:
                _adopt_snapshots(folder)
        if replaces:
            run = Run.open(out)
            point_files(run, sets.of(run))


def _adopt_snapshots(folder: OutputFolder) -> None:
    """Those that `caffe train` wrote would pass as the snapshots of the next run."""
    if folder.files is not None:
        folder.record(*snapshots_in(folder.path))
