"""Caffe among other processes: forks, threads left running, and launchers."""

import os
import sys

import pytest
from rig import (
    center_loss,
    data_layer,
    inputs,
    joint_head,
    random_batch,
    run,
    run_caffe,
    write_lmdb,
    write_solver,
)

import caffe

FORK = """if True:
    import os, sys, numpy, caffe
    solver = caffe.get_solver(sys.argv[1])
    solver.step(1)
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
    try:
        solver.step(9)
        print(solver.net.params["center"][0].data.sum(), flush=True)
    except caffe.Error as error:
        print(error, flush=True)
    del solver
    if child:
        sys.exit(status)"""

LOADER = """
import multiprocessing, threading, time, caffe
class Loader(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(2, 3)
        top[1].reshape(2)
        {worker}(target=time.sleep, args=(999,)).start()
    def reshape(self, bottom, top): pass
    def forward(self, bottom, top): {forward}
"""


def test_forked_child_trains_as_its_parent_does(tmp_path):
    wide = inputs((512, 512)) + joint_head(width=512).replace(
        "weight_filler", "bias_filler { value: 1 } weight_filler"
    )
    threads = os.environ | {"OMP_NUM_THREADS": "2"}
    result = run(sys.executable, "-c", FORK, write_solver(tmp_path, wide), env=threads)
    child, parent = map(float, result.stdout.split())
    assert child == parent != 0


def test_forked_child_is_refused_its_parents_reading_thread(tmp_path):
    db = write_lmdb(tmp_path / "db", *random_batch(0, 50))
    solver = write_solver(tmp_path, data_layer(db, 4) + joint_head())
    result = run(sys.executable, "-c", FORK, solver, check=True)
    child, parent = result.stdout.splitlines()
    assert "Make the net in the child" in child
    assert float(parent) != 0


@pytest.mark.parametrize(
    ("worker", "forward", "status"),
    [
        ("threading.Thread", "pass", 0),
        ("threading.Thread", "1 / 0", 1),
        ("multiprocessing.Process", "pass", 0),
    ],
)
def test_caffe_train_ends_beside_a_loader(tmp_path, worker, forward, status):
    (tmp_path / "loader.py").write_text(LOADER.format(worker=worker, forward=forward))
    layers = """layer { name: "in" type: "Python" top: "x" top: "y"
      python_param { module: "loader" layer: "Loader" } }"""
    solver = write_solver(tmp_path, layers + center_loss(), "max_iter: 2")
    path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = run_caffe("train", "-solver", solver, env=os.environ | path)
    assert result.returncode == status
    assert (tmp_path / "run_iter_2.solverstate").exists() == (status == 0)


def test_second_solver_onto_the_same_snapshots_is_refused(tmp_path):
    path = write_solver(tmp_path, inputs() + center_loss(), "max_iter: 1")
    solver, second = caffe.get_solver(path), []
    solver.add_callback(
        lambda: second.append(run_caffe("train", "-solver", path)), lambda: None
    )
    solver.solve()
    assert "Another process is training" in second[0].stderr
    run_caffe("train", "-solver", path, check=True)
    assert not list(tmp_path.glob(".*"))


def test_torchruns_copies_are_refused(tmp_path):
    solver = write_solver(tmp_path, inputs() + center_loss(), "max_iter: 1")
    env = os.environ | {"WORLD_SIZE": "2", "RANK": "0"}
    result = run_caffe(
        "train", "-solver", solver, env=env | {"TORCHELASTIC_RUN_ID": "none"}
    )
    assert result.returncode == 1
    assert "separate copy" in result.stderr
    assert not list(tmp_path.glob("run_*"))
    run_caffe("train", "-solver", solver, env=env, check=True)
