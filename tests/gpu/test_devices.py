"""Any object may be made in one mode, and used or freed in another."""

import gc
import itertools
import signal
import subprocess
import time

import pytest
from rig import (
    BIN,
    close,
    data_layer,
    joint_head,
    make_net,
    make_solver,
    parameters,
    random_batch,
    run_caffe,
    write_lmdb,
    write_solver,
)

import caffe

pytestmark = pytest.mark.gpu
two_cards = pytest.mark.skipif(caffe.gpu_count() < 2, reason="needs two cards")
MODES = {"cpu": caffe.set_mode_cpu, "gpu": caffe.set_mode_gpu}


@pytest.fixture(autouse=True)
def back_to_the_cpu():
    yield
    caffe.set_mode_cpu()


@pytest.fixture
def db(tmp_path):
    return write_lmdb(tmp_path / "db", *random_batch(0, 50))


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=4)), ids=str)
def test_solver_across_modes(tmp_path, db, modes):
    layers = data_layer(db, 8) + joint_head()
    expected = make_solver(tmp_path / "cpu", layers, "display: 1")
    expected.step(12)
    made, first, second, freed = (MODES[mode] for mode in modes)
    made()
    solver, timer = make_solver(tmp_path, layers, "display: 1"), caffe.Timer()
    first()
    timer.start()
    solver.step(6)
    second()
    solver.step(6)
    timer.stop()
    freed()
    assert timer.ms >= 0
    close(parameters(solver.net), parameters(expected.net))
    del solver, timer
    gc.collect()


def test_a_net_runs_after_one_that_ran_out_of_memory(tmp_path):
    def chain(values, length):
        text = f"""layer {{ name: "in" type: "Input" top: "x0"
          input_param {{ shape {{ dim: {values} }} }} }}"""
        for i in range(length):
            text += f"""layer {{ name: "{i}" type: "ReLU" bottom: "x{i}"
              top: "x{i + 1}" }}"""
        return make_net(tmp_path, text, caffe.TEST)

    caffe.set_mode_gpu()
    with pytest.raises(caffe.Error, match="memory"):
        chain(2_000_000_000, 100).forward()
    net = chain(2, 1)
    net.blobs["x0"].data[...] = -1, 2
    assert net.forward()["x1"].tolist() == [0, 2]


@two_cards
@pytest.mark.parametrize("layer_wise", ["true", "false"])
def test_nccl_equals_one_large_batch(tmp_path, db, layer_wise):
    extra = f"max_iter: 9 layer_wise_reduce: {layer_wise}"
    solver = write_solver(tmp_path, data_layer(db, 4) + joint_head(), extra)
    run_caffe("train", "-solver", solver, "-gpu", "0,1", check=True)
    weights = tmp_path / "run_iter_9.caffemodel"
    found = caffe.Net(tmp_path / "net.prototxt", caffe.TEST, weights=weights)
    expected = make_solver(tmp_path / "one", data_layer(db, 8) + joint_head())
    expected.step(9)
    close(parameters(found), parameters(expected.net))


@two_cards
def test_ctrl_c_under_nccl_snapshots_and_ends(tmp_path, db):
    extra = "max_iter: 99999999 snapshot: 1000"
    solver = write_solver(tmp_path, data_layer(db, 4) + joint_head(), extra)
    command = [BIN / "caffe", "train", "-solver", solver, "-gpu", "0,1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        while not list(tmp_path.glob("*.solverstate")) and job.poll() is None:
            time.sleep(0.01)
        time.sleep(0.05)
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 0
    assert len(list(tmp_path.glob("*.solverstate"))) > 1
