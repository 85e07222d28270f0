"""`train`: from labelled data to a run's folder, on one process or on MPI ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import caffe
import caffe.mpi
from centerloss.data.opening import Data, paths_in
from centerloss.errors import Error
from centerloss.evaluation.exposure import same_names
from centerloss.files import OutputFolder, PathLike
from centerloss.inference.model import Model
from centerloss.nets import loading
from centerloss.recipe import Recipe, with_recipe
from centerloss.run import KIND, Run, has_weights, snapshots_in
from centerloss.training.defaults import choose_recipe, imported_parent, parent_run
from centerloss.training.resuming import point_files, resume_run
from centerloss.training.sets import Sets
from centerloss.training.starting import Request, start_run
from centerloss.training.stepping import Diverged, Leader, Observers, follow
from centerloss.training.watching import Callback, event_writer

SNAPSHOT_SECONDS = 60.0


def train(
    data: Data,
    out: PathLike,
    *,
    recipe: Recipe | PathLike | None = None,
    val: Data | None = None,
    test: Data | None = None,
    same_classes: bool = False,
    new_classes: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    gpu: bool = False,
    tensorboard: bool = False,
    snapshot_seconds: float = SNAPSHOT_SECONDS,
    callback: Callback | None = None,
    **settings: Any,
) -> Model:
    """Train on `data` into the folder `out`.

    `data`, `val` and `test` are anything that `convert` reads or wrote; what is not
    converted yet is converted into the run. `same_classes` and `new_classes` say
    whether equal class names in `weights`, `val` or `test` are the classes of `data`.

    `settings` are the fields of `Recipe`, and overrule those of `recipe`, which may be
    a TOML file. With `resume`, a run that `out` already holds goes on from its last
    snapshot; of its settings only `steps`, `patience` and `check_every` may change.

    Every `check_every` steps, `callback(step, figures, model)` gets the latest losses
    and watched figures by name, and a `Model` of the weights at that step. If it
    returns true, the run ends there.

    Under mpirun every rank calls this, only rank 0 calls back, and `out` must be on a
    disk that all share.
    """
    loading.path_text(Path(out).resolve())
    with caffe.mpi.world() as world, loading.device(gpu, world.local_rank):
        if world.rank:
            follow(world)
        else:
            events = event_writer() if tensorboard else None
            observers = Observers(snapshot_seconds, events, callback)
            job = _Job(
                data,
                {k: v for k, v in {"val": val, "test": test}.items() if v is not None},
                Request(
                    with_recipe(recipe, settings),
                    same_names(new_classes, same_classes),
                    *(world.size, gpu),
                ),
            )
            with _run_in(Path(out), job, resume, overwrite) as (run, sets):
                solver = point_files(run, sets)
                Leader(run, sets, observers, gpu).lead(world, solver)
        world.broadcast(None)  # The other ranks wait here for the model's file.
    return Model(out, gpu=gpu)


@dataclass(frozen=True)
class _Job:
    """The caller's data, and the rest of the request."""

    data: Data
    watched: dict[str, Data]
    request: Request

    @property
    def inputs(self) -> list[Path]:
        return [
            p for data in (self.data, *self.watched.values()) for p in paths_in(data)
        ]

    def start(self, folder: OutputFolder) -> tuple[Run, Sets]:
        parent = parent_run(self.request.settings.get("weights"))
        choose_recipe(self.request.settings, None, parent)  # Converting may take long.
        _adopt_snapshots(folder)
        with folder.stage(True, self.inputs) as stage:
            like = parent.format if parent else None
            sets = Sets.open(self.data, self.watched, stage, like)
            with imported_parent(self.request.settings, sets.train.format) as parent:
                start_run(stage, self.request, sets, parent)
        run = Run.open(folder.path)
        return run, sets.of(run)

    def resume(self, folder: Path, scratch: Path) -> tuple[Run, Sets]:
        stored = Run.open(folder)
        given = Sets.open(self.data, self.watched, scratch, stored.format)
        run = resume_run(stored, given.train, self.request.settings)
        sets = given.of(run)
        run = sets.related_to(run, self.request.same_classes)
        if (run.recipe, run.same_classes) != (stored.recipe, stored.same_classes):
            run.save()
        return run, sets


@contextmanager
def _run_in(
    out: Path, job: _Job, resume: bool, overwrite: bool
) -> Iterator[tuple[Run, Sets]]:
    """Yield the run to train, locked. One that replaces a model moves in afterwards."""
    with OutputFolder(out.resolve(), KIND) as folder:
        if folder.has_output and not (resume or overwrite):
            raise Error(f"{out} holds a run; pass --resume or --overwrite")
        if resume := resume and folder.has_output:
            replaces = folder.replacement.has_output
        else:
            folder.check(overwrite, job.inputs)
            replaces = folder.has_output and has_weights(folder.path)
        with folder.grow(replaces) as growing, ExitStack() as held:
            if resume:
                scratch = held.enter_context(growing.scratch())
                run, sets = job.resume(growing.path, scratch)
            else:
                run, sets = job.start(growing)
            try:
                yield run, sets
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
