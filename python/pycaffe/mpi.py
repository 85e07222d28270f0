"""Train one model on every rank of an MPI job; see docs/distributed.md."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from caffe import _caffe, _signals
from caffe.proto import caffe_pb2

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")
StrPath = str | os.PathLike[str]
_TEST_FIELDS = (
    "test_net",
    "test_net_param",
    "test_state",
    "test_iter",
    "test_interval",
)


class World:
    """The ranks of this job. Outside mpirun there is one, and no MPI is needed.

    As a context manager, it ends all ranks if the block fails on this one.
    """

    def __init__(self, comm: MPI.Intracomm | None = None) -> None:
        self._comm = comm
        self.rank = comm.rank if comm else 0
        self.size = comm.size if comm else 1
        self.local_rank = 0
        """This rank's place among those on its machine, to choose a GPU by."""
        self._asked_to_stop = self._stopped = self._snapshots = False
        if comm:
            self._share_machine(comm)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is not None and self._comm and not self._stopped:
            from mpi4py.run import set_abort_status

            # At exit, so that the cause is printed first.
            set_abort_status(error)

    def broadcast(self, value: T) -> T:
        """Return rank 0's value, which must be picklable, on every rank."""
        shared: T = self._comm.bcast(value) if self._comm else value
        return shared

    def solver(
        self,
        path: StrPath,
        weights: StrPath | None = None,
        snapshot: StrPath | None = None,
    ) -> _caffe.SGDSolver:
        """Make this rank's solver. Only rank 0 reads `weights` or `snapshot`."""
        if weights and snapshot:
            raise _caffe.Error("Give weights or a snapshot to resume, not both.")
        return self._replicate(_caffe._read_solver(path), snapshot, weights)

    def solve(self, solver: _caffe.Solver) -> None:
        """Train to max_iter. Rank 0 alone tests and snapshots."""
        with self.interruptible(solver):
            if self.rank:
                solver.step(solver.param.max_iter - solver.iter)
                return
            try:
                solver.solve()
            except KeyboardInterrupt:
                if self._stopped and self._snapshots:
                    solver.snapshot()
                raise
        if self._comm and solver.iter < solver.param.max_iter:
            raise _caffe.Error(f"Stopped on request at iteration {solver.iter}.")

    @contextmanager
    def interruptible(self, solver: _caffe.Solver) -> Iterator[None]:
        """Within this block, SIGINT or SIGTERM to any rank stops them all together.

        `solver.step` then raises KeyboardInterrupt at one iteration on every rank,
        and none leaves the block before rank 0 does, so it has time to snapshot.
        """
        if not self._comm:
            yield
            return

        def ask_to_stop() -> None:
            self._asked_to_stop = True

        def rescue() -> None:
            if self.rank == 0 and self._snapshots:
                solver.snapshot()

        self._asked_to_stop = self._stopped = False
        with _signals.deferred(ask_to_stop, rescue):
            try:
                yield
            finally:
                if self._stopped:
                    self._comm.Barrier()

    def _all_gather(self, mine: bytes = b"") -> list[bytes]:
        """Every rank's bytes. If one rank was asked to stop, all raise here."""
        assert self._comm
        gathered = self._comm.allgather((mine, self._asked_to_stop))
        if any(asked for _, asked in gathered):
            self._asked_to_stop, self._stopped = False, True
            raise KeyboardInterrupt
        return [part for part, _ in gathered]

    def _leave(self, status: int) -> None:
        """What the interpreter's exit would do for MPI."""
        if self._comm:
            from mpi4py import MPI

            self._comm.Abort(status) if status else MPI.Finalize()

    def _share_machine(self, comm: MPI.Intracomm) -> None:
        from mpi4py import MPI

        cores = os.sched_getaffinity(0)
        neighbours = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank = neighbours.rank
        # Thread pools that each take all of the same cores spin against each other.
        sharing = sum(bool(cores & theirs) for theirs in neighbours.allgather(cores))
        if "OMP_NUM_THREADS" not in os.environ:
            # A quota is the container's, so it is shared by all the ranks in it.
            limited = _caffe.cpu_count() < len(cores)
            share = _caffe.cpu_count() // (neighbours.size if limited else sharing)
            _caffe._set_threads(max(1, share))

    def _replicate(
        self,
        serialized: bytes,
        snapshot: StrPath | None,
        weights: StrPath | None = None,
    ) -> _caffe.SGDSolver:
        param = caffe_pb2.SolverParameter.FromString(serialized)
        if self.rank or snapshot or weights:
            param.ClearField("weights")
        if self.rank:
            for field in _TEST_FIELDS:
                param.ClearField(field)
        if self._comm:
            _caffe.set_solver_count(self.size)
            _caffe.set_solver_rank(self.rank)
            _caffe.set_multiprocess(True)
        solver = _caffe._make_solver(param.SerializeToString())
        if weights and not self.rank:
            solver.net.copy_from(weights)
        if snapshot and not self.rank:
            solver.restore(snapshot)
        if self._comm:
            self._snapshots = param.snapshot_after_train
            _join(self._comm, solver, self._all_gather)
        return solver


def _join(
    comm: MPI.Intracomm,
    solver: _caffe.SGDSolver,
    all_gather: Callable[..., list[bytes]],
) -> None:
    """Start every rank from rank 0's state, and keep them together."""
    from mpi4py import MPI

    blobs = [blob for layer in solver.net.layers for blob in layer.blobs]
    shapes = [blob.shape for blob in blobs]
    if comm.bcast(shapes) != shapes:
        raise _caffe.Error(f"Rank {comm.rank}'s net is not rank 0's. Give them one.")
    iteration, step = comm.bcast((solver.iter, solver._current_step))
    _broadcast_data(comm, blobs)
    if iteration:
        _broadcast_data(comm, solver._history)
        solver._seek(iteration, step)

    learnable = solver.net._learnable

    def average_gradients() -> None:
        for blob in learnable:
            gradient = blob.diff
            comm.Allreduce(MPI.IN_PLACE, gradient)
            gradient *= 1 / comm.size

    solver.add_callback(all_gather, average_gradients)
    _caffe._join(solver, all_gather)


def _broadcast_data(comm: MPI.Intracomm, blobs: Iterable[_caffe.Blob]) -> None:
    for blob in blobs:
        comm.Bcast(blob.data)


@functools.cache
def world() -> World:
    """The job that this process was started in."""
    ranks = _caffe._launched_ranks()
    if ranks <= 1:
        return World()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise _caffe.Error(
            f"This is one of {ranks} ranks, but mpi4py does not load ({error}), "
            "so each would train a separate copy onto one snapshot. In the "
            'checkout, run: pip install ".[mpi]"; then start the job with mpirun'
        ) from error
    if MPI.COMM_WORLD.size != ranks:
        raise _caffe.Error(
            f"{ranks} ranks were started, but mpi4py sees {MPI.COMM_WORLD.size}, so "
            "each would train a separate copy onto one snapshot. Start them with the "
            "mpirun of the MPI library that mpi4py uses."
        )
    job = World(MPI.COMM_WORLD)
    print_error = sys.excepthook

    def end_all_ranks(*raised: Any) -> None:
        job.__exit__(*raised)
        print_error(*raised)

    sys.excepthook = end_all_ranks
    return job
