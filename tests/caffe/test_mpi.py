"""Several ranks train as one process does on the batch of all of them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from rig import (
    BIN,
    center_loss,
    close,
    data_layer,
    image_layer,
    inputs,
    joint_head,
    make_solver,
    mpirun,
    parameters,
    random_batch,
    run,
    write_images,
    write_lmdb,
    write_solver,
)

import caffe

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
RANK = """if True:
    import sys, numpy, caffe
    world = caffe.mpi.world()
    solver = world.solver(sys.argv[1], snapshot=None if world.rank else sys.argv[2])
    world.solve(solver)
    values = [b.data.ravel() for p in solver.net.params.values() for b in p]
    numpy.save(f"{sys.argv[1]}.{world.rank}", numpy.concatenate(values))"""
IGNORE = "loss_param { ignore_label: -1 }"


def train(ranks, solver, snapshot=""):
    result = run(*mpirun(ranks), sys.executable, "-c", RANK, solver, snapshot)
    assert result.returncode == 0, result.stderr[-3000:]
    return [np.load(f"{solver}.{rank}.npy") for rank in range(ranks)]


def one_process(folder, layers, steps, extra=""):
    solver = make_solver(folder / "one", layers, extra)
    solver.step(steps)
    return parameters(solver.net)


def saved(folder, steps):
    model = folder / f"run_iter_{steps}.caffemodel"
    return parameters(caffe.Net(folder / "net.prototxt", caffe.TEST, weights=model))


@pytest.mark.parametrize(
    ("ranks", "settings", "extra", "ignored"),
    [
        (2, 'center_filler { type: "gaussian" }', "", False),
        (3, "margin: 0.5", "iter_size: 2 test_iter: 1 test_interval: 3", False),
        (4, "init: FIRST_BATCH", "", False),
        (3, "init: FIRST_BATCH", "iter_size: 2 display: 1", True),
    ],
)
def test_ranks_equal_one_large_batch(tmp_path, ranks, settings, extra, ignored):
    x, y = random_batch(0, rows=60)
    if ignored:
        y[1::ranks] = y[::7] = -1  # All of rank 1's labels, and some of the others'.
    db = write_lmdb(tmp_path / "db", x, y)
    head = joint_head(settings, IGNORE)
    solver = write_solver(tmp_path, data_layer(db, 4) + head, extra + " max_iter: 9")
    first, *others = train(ranks, solver)
    for other in others:
        assert np.array_equal(other, first)
    close(first, one_process(tmp_path, data_layer(db, 4 * ranks) + head, 9, extra))


def test_ranks_share_out_an_image_list(tmp_path):
    (tmp_path / "list").write_text("\n".join(write_images(tmp_path, 12)))
    layers = {n: image_layer(tmp_path / "list", n) + joint_head() for n in (2, 4)}
    first, _ = train(2, write_solver(tmp_path, layers[2], "max_iter: 5"))
    close(first, one_process(tmp_path, layers[4], 5))


def test_only_rank_zero_needs_the_snapshot(tmp_path):
    layers = data_layer(write_lmdb(tmp_path / "db", *random_batch(0, 50)), 4)
    solver = write_solver(
        tmp_path, layers + joint_head(), "max_iter: 9 snapshot: 6", "Adam"
    )
    unbroken, _ = train(2, solver)
    for resumed in train(2, solver, tmp_path / "run_iter_6.solverstate"):
        assert np.array_equal(resumed, unbroken)


def test_caffe_train_with_one_rank_reporting(tmp_path):
    db = write_lmdb(tmp_path / "db", *random_batch(0, 50))
    extra = "max_iter: 6 test_iter: 1 test_interval: 6"
    solver = write_solver(tmp_path, data_layer(db, 4) + joint_head(), extra)
    log = run(*mpirun(2), BIN / "caffe", "train", "-solver", solver, check=True).stderr
    assert log.count("Iteration 6, Testing net") == 1
    assert log.count("Snapshotting solver state") == 1
    expected = one_process(tmp_path, data_layer(db, 8) + joint_head(), 6, extra)
    close(saved(tmp_path, 6), expected)


@pytest.mark.parametrize("through", ["command", "script"])
def test_bad_label_on_one_rank_ends_the_job(tmp_path, through):
    x, y = random_batch(0, 50)
    y[33] = 5
    layers = data_layer(write_lmdb(tmp_path / "db", x, y), 4) + joint_head()
    solver = write_solver(tmp_path, layers, "max_iter: 6 snapshot: 2")
    command = [BIN / "caffe", "train", "-solver", solver]
    if through == "script":
        command = [sys.executable, "-c", RANK, solver, ""]
    result = run(*mpirun(2), *command)
    assert result.returncode != 0
    assert "has label 5" in result.stderr
    assert (tmp_path / "run_iter_4.solverstate").exists()


def test_killed_rank_ends_the_job_and_it_resumes(tmp_path):
    db = write_lmdb(tmp_path / "db", *random_batch(0, 50))
    extra = "max_iter: 99999999 snapshot: 50"
    solver = write_solver(tmp_path, data_layer(db, 4) + joint_head(), extra)
    command = [*mpirun(2), BIN / "caffe", "train", "-solver", solver]
    state = tmp_path / "run_iter_50.solverstate"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        while not state.exists() and job.poll() is None:
            time.sleep(0.01)
        ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(int(ranks[-1]), 9)
        assert job.wait(60) != 0
    solver.write_text(solver.read_text().replace("99999999", "55"))
    run(*command, "-snapshot", state, check=True)
    close(
        saved(tmp_path, 55), one_process(tmp_path, data_layer(db, 8) + joint_head(), 55)
    )


SLOW = """
import pathlib, time, caffe
class Slow(caffe.Layer):
    passes = 0
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): pass
    def forward(self, bottom, top):
        self.passes += 1
        if self.passes == 4:
            pathlib.Path(__file__).with_name("in-step").touch()
            time.sleep(float(self.param_str))
"""


@pytest.mark.parametrize(
    ("target", "number", "pause"),
    [
        ("mpirun", signal.SIGINT, 60),  # The step outlasts mpirun's patience.
        ("mpirun", signal.SIGTERM, 60),
        ("rank", signal.SIGTERM, 1.5),  # The ranks drop the step when they next meet.
    ],
)
def test_a_signal_leaves_a_whole_snapshot(tmp_path, target, number, pause):
    iteration = 3  # The signal comes during the fourth step.
    (tmp_path / "slow.py").write_text(SLOW)
    db = write_lmdb(tmp_path / "db", *random_batch(0, 50))
    slow = f"""layer {{ name: "slow" type: "Python" bottom: "center" python_param {{
      module: "slow" layer: "Slow" param_str: "{pause}" }} }}"""
    layers = data_layer(db, 4) + joint_head()
    solver = write_solver(tmp_path, layers + slow, "max_iter: 99999999")
    command = [*mpirun(2), BIN / "caffe", "train", "-solver", solver]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=env) as job:
        while not (tmp_path / "in-step").exists() and job.poll() is None:
            time.sleep(0.01)
        ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(job.pid if target == "mpirun" else int(ranks[-1]), number)
        assert job.wait(50) != 0
    assert (tmp_path / f"run_iter_{iteration}.solverstate").exists()
    (tmp_path / "net.prototxt").write_text(layers)
    expected = one_process(tmp_path, data_layer(db, 8) + joint_head(), iteration)
    close(saved(tmp_path, iteration), expected)


@pytest.mark.parametrize("native", [False, True], ids=["no mpi4py", "binary"])
def test_without_mpi_the_command_refuses(tmp_path, monkeypatch, native):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    solver = write_solver(tmp_path, inputs() + center_loss(), "max_iter: 1")
    tool = f"{caffe.__path__[0]}/bin/caffe" if native else BIN / "caffe"
    result = run(*mpirun(2), tool, "train", "-solver", solver)
    assert result.returncode != 0
    assert '".[mpi]"' in result.stderr
    assert not list(tmp_path.glob("run_*"))


def test_replicas_that_nothing_joins_are_refused(tmp_path):
    solver = make_solver(tmp_path, inputs() + center_loss())
    caffe.set_solver_count(2)
    try:
        with pytest.raises(caffe.Error, match="would drift apart"):
            solver.step(1)
    finally:
        caffe.set_solver_count(1)


@pytest.fixture
def two_hosts():
    """Two network namespaces, named by their addresses and joined by one cable."""
    hosts = [f"10.213.{os.getpid() % 250}.{i}" for i in (1, 2)]
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            if not shutil.which("ip") or run("ip", "netns", "add", host).returncode:
                pytest.skip("needs the right to make network namespaces")
            cleanup.callback(run, "ip", "netns", "delete", host)
        cable = f"link add cable netns {hosts[0]} type veth peer cable netns {hosts[1]}"
        run("ip", *cable.split(), check=True)
        for host in hosts:
            address = f"addr add {host}/24 dev cable"
            for line in (address, "link set cable up", "link set lo up"):
                run("ip", "-n", host, *line.split(), check=True)
        yield hosts


def test_two_hosts(tmp_path, two_hosts):
    login = tmp_path / "login"
    login.write_text("""#!/bin/sh
        host=$1; shift
        exec ip netns exec $host unshare --uts sh -c "hostname second; $*"
    """)
    login.chmod(0o755)
    db = write_lmdb(tmp_path / "db", *random_batch(0, 50))
    solver = write_solver(tmp_path, data_layer(db, 4) + joint_head(), "max_iter: 200")
    options = ["--host", ",".join(two_hosts), "--mca", "plm_rsh_agent", login]
    options += ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--bind-to", "none"]
    inside = ["ip", "netns", "exec", two_hosts[0]]
    result = run(
        *inside, *mpirun(2, *options), BIN / "caffe", "train", "-solver", solver
    )
    assert result.returncode == 0, result.stderr[-3000:]
    expected = one_process(tmp_path, data_layer(db, 8) + joint_head(), 200)
    close(saved(tmp_path, 200), expected)
    packets = run(*inside, "cat", "/sys/class/net/cable/statistics/rx_packets").stdout
    assert int(packets) > 200
