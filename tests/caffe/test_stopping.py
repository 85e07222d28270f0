"""A step that is stopped, diverges or runs out of memory changes nothing."""

import sys

import numpy as np
import pytest
from rig import (
    centers,
    data_layer,
    feed,
    inputs,
    joint_head,
    make_solver,
    mpirun,
    parameters,
    random_batch,
    run,
    write_lmdb,
    write_solver,
)

import caffe

ENDLESS = """
import os, signal, sys, caffe
signal.signal(signal.SIGTERM, signal.default_int_handler)
with caffe.mpi.world() as world:
    solver = world.solver(sys.argv[1])
    before = solver.net.params["feature"][0].data.copy()
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    if world.rank == world.size - 1:
        signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        with world.interruptible(solver):
            solver.step(1)
    except KeyboardInterrupt:
        after = solver.net.params["feature"][0].data
        print("stopped", solver.iter, (after == before).all())
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_stops_a_step_between_its_passes(tmp_path, ranks):
    data = data_layer(write_lmdb(tmp_path / "db", *random_batch(0, 50)), 3)
    solver = write_solver(
        tmp_path, data + joint_head(), f"iter_size: {10**9} snapshot_after_train: false"
    )
    launcher = mpirun(ranks) if ranks > 1 else []
    result = run(*launcher, sys.executable, "-c", ENDLESS, solver)
    assert result.stdout.count("stopped") == result.stdout.count("True") == ranks, (
        result.stderr
    )


@pytest.mark.parametrize("by_hand", [False, True])
def test_divergence_has_a_type_of_its_own(tmp_path, by_hand):
    solver = make_solver(tmp_path, inputs() + joint_head())
    feed(solver.net, *random_batch(0))
    before = parameters(solver.net)

    def spoil():
        solver.net.params["score"][0].diff[0, 0] = np.nan

    solver.add_callback(lambda: None, spoil)
    with pytest.raises(caffe.Diverged, match="gradient of layer 'score'"):
        if by_hand:
            solver.net.forward()
            solver.net.backward()
            spoil()
            solver.apply_update()
        else:
            solver.step(1)
    np.testing.assert_array_equal(parameters(solver.net), before)
    # The refused step's stage is gone, so another update moves no center.
    solver.net.params["score"][0].diff[...] = 0
    solver.apply_update()
    assert not centers(solver.net).any()
    assert issubclass(caffe.Diverged, caffe.Error)


OUT_OF_MEMORY = """
import re, resource, sys, caffe
solver = caffe.get_solver(sys.argv[1])
solver.net.blobs["x"].data[...] = 1e-4
def shrink():
    used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])
    resource.setrlimit(resource.RLIMIT_AS, ((used << 10) + (20 << 20),) * 2)
solver.add_callback(lambda: None, shrink)
try:
    solver.step(1)
except caffe.Error as error:
    print(error, solver.iter, solver.net.params["center"][0].data.any())
"""


def test_no_center_moves_if_the_history_does_not_fit(tmp_path):
    solver = write_solver(tmp_path, inputs((1, 10**5)) + joint_head(width=200))
    said = run(sys.executable, "-c", OUT_OF_MEMORY, solver, check=True).stdout
    assert "needs at least" in said
    assert said.split()[-2:] == ["0", "False"]
