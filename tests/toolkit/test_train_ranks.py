"""`centerloss train` under mpirun."""

import shutil
import subprocess

import numpy as np
import pytest
import rig
from samples import (
    COMMAND,
    TINY,
    flags,
    wait_for,
    weights,
)

import centerloss
from centerloss import Model
from centerloss.run import Run


def mpi_command(*arguments):
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("mpirun is not installed")
    return [*rig.mpirun(2), *COMMAND, *map(str, arguments)]


def mpirun(*arguments):
    command = mpi_command(*arguments)
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_two_ranks_train_and_resume_as_one_with_twice_the_batch(data, tmp_path):
    # LeNet++ has no BatchNorm, whose statistics would be each rank's own.
    settings = TINY | {"backbone": "lenet++", "drop_at": 0.5, "steps": 10}
    settings |= {"loss": "softmax+center+triplet", "augment": "affine", "warmup": 3}
    for more in (flags(settings), ["--steps=14"]):
        result = mpirun("train", data, tmp_path / "two", "--resume", *more)
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("model.caffemodel") == 1
    settings |= {"batch_size": 32, "steps": 14, "drop_at": [5 / 14]}
    one = weights(centerloss.train(data, tmp_path / "one", **settings))
    for name, blobs in weights(Model(tmp_path / "two")).items():
        np.testing.assert_allclose(blobs[0], one[name][0], atol=1e-4, err_msg=name)


def test_all_ranks_stop_when_rank_0_runs_out_of_patience(data, tmp_path):
    settings = flags(TINY | {"steps": 10**6, "warmup": 0, "check_every": 3})
    run = tmp_path / "run"
    result = mpirun("train", data, run, "--hold-out=0.2", "--patience=2", *settings)
    assert result.returncode == 0, result.stderr
    assert 9 <= Run.open(run).trained_steps < 1000


def test_under_mpirun_a_refusal_ends_all_ranks(trained, data, tmp_path):
    for arguments, message in (
        (["train", data, trained], "holds a run"),
        (["export", trained, tmp_path / "out"], "only `centerloss train`"),
    ):
        result = mpirun(*arguments)
        assert result.returncode and message in result.stderr
    assert not list(tmp_path.iterdir())


def test_sigterm_to_mpirun_leaves_a_snapshot(data, tmp_path):
    run, settings = tmp_path / "run", flags(TINY | {"steps": 10**6})
    command = mpi_command("train", data, run, *settings)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            log = run / "caffe.log"
            wait_for(lambda: log.exists() and "Iteration 0" in log.read_text(), process)
        finally:
            process.terminate()
    assert Run.open(run).solver_states()
