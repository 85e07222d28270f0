"""What whole nets cost on a card, and how they bear with an unhelpful one.

The simulated card counts what a real one would be asked to do. It measures no time.
"""

import gc
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import simulated_card as card
from rig import (
    center_loss,
    close,
    feed,
    inputs,
    joint_head,
    make_solver,
    parameters,
    random_batch,
    run_caffe,
    write_lmdb,
)

import caffe
from caffe.proto import caffe_pb2
from centerloss.nets.loading import as_file

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from training_step import SOLVER, CaffeSolver, batch
from training_step_nets import build

pytestmark = [pytest.mark.gpu, card.only]
GB = 1e9


@pytest.fixture(autouse=True)
def on_the_card():
    caffe.set_mode_gpu()
    yield
    caffe.set_mode_cpu()


@pytest.fixture(params=["DEFAULT", "GRAPH"])
def engine(request, monkeypatch):
    monkeypatch.setenv("CAFFE_ENGINE", request.param)
    return request.param


@pytest.fixture
def counting():
    with card.settings(arithmetic=0, workspace=0, capacity=80 * GB):
        gc.collect()
        yield


def unfilled(net):
    """Drawing 25 million weights would take longer than the rest of a test."""
    for layer in net.layer:
        for field in "convolution_param", "inner_product_param":
            if layer.HasField(field):
                getattr(layer, field).ClearField("weight_filler")
    return net


def resnet50(images, size=224):
    return unfilled(build("resnet50", (images, 3, size, size), 1000))


def small_net():
    return build("resnet18", (4, 3, 24, 24), 5, width=8)


def trainer(net, gpu=True, **settings):
    solver = caffe_pb2.SolverParameter()
    solver.MergeFrom(SOLVER)
    solver.MergeFrom(caffe_pb2.SolverParameter(**settings))
    made = CaffeSolver(net, solver, gpu)
    made.net.share_memory()
    return made


def train(net, gpu=True, steps=3, **settings):
    made = trainer(net, gpu, **settings)
    made.feed(*batch(net))
    made.solver.step(steps)
    return parameters(made.net)


def write_job(folder, data, extra=""):
    """A shared slope is one value, which would misalign the filters after it."""
    net = build("lenet++", (4, 1, 8, 8), 5, width=8)
    del net.layer[0]
    features, labels = random_batch(0, 20, 64)
    write_lmdb(folder / "db", features, labels)
    (folder / "net.prototxt").write_text(f"""
      layer {{ name: "in" top: "x" top: "label" {data % (folder / "db")} }}
      layer {{ name: "image" type: "Reshape" bottom: "x" top: "image"
              reshape_param {{ shape {{ dim: [0, 1, 8, 8] }} }} }}
      layer {{ name: "slope" type: "PReLU" bottom: "image" top: "data"
              prelu_param {{ channel_shared: true }} }}
      {net}""")
    (folder / "solver.prototxt").write_text(f"""net: "{folder}/net.prototxt" {SOLVER}
      max_iter: 6 snapshot_prefix: "{folder}/run" {extra}""")
    return folder / "solver.prototxt"


SOURCES = {
    "Batch": 'type: "Batch" batch_param { source: "%s" batch_size: 4 }',
    "Data": 'type: "Data" data_param { source: "%s" backend: LMDB batch_size: 4 }',
}


def wait_for_the_card():
    timer = caffe.Timer()
    timer.start()
    timer.stop()
    assert timer.ms >= 0


def peak_of(work):
    wait_for_the_card()  # Then CUDA's pool gives back what is free.
    card.reset_counts()
    before = card.count("memory")
    work()
    return card.count("peak") - before


@pytest.mark.parametrize("precision", ["FLOAT32", "BFLOAT16"])
def test_a_resnet50_step_is_600_launches_and_one_wait(counting, engine, precision):
    net = resnet50(32, 120)
    made = trainer(net, precision=precision)
    made.solver.step(3)
    made.feed(*batch(net))
    card.reset_counts()
    made.solver.step(1)
    assert card.count("launches") <= (600 if engine == "DEFAULT" else 60)
    assert card.count("waits") == 1
    assert 0 <= card.count("uploaded") - 4 * sum(x.size for x in batch(net)) < 4096
    assert card.count("downloaded") < 4096


@pytest.mark.parametrize("source", SOURCES)
def test_a_step_from_a_database_waits_once(tmp_path, source):
    solver = caffe.get_solver(write_job(tmp_path, SOURCES[source]))
    solver.net.share_memory()
    solver.step(2)
    card.reset_counts()
    solver.step(5)
    assert card.count("waits") == 5


def test_smoothing_ignored_labels_and_accuracy_add_no_wait(tmp_path):
    ignoring = "loss_param { ignore_label: 1 }"
    head = joint_head(loss_param=ignoring).replace(
        'top: "softmax"', 'top: "softmax" softmax_param { label_smoothing: 0.1 }'
    )
    head += """layer { name: "right" type: "Accuracy" bottom: "score" bottom: "y"
                       top: "right" }"""
    net, found = inputs().replace("force_backward: true", "") + head, []
    for mode in "CPU", "GPU":
        getattr(caffe, f"set_mode_{mode.lower()}")()
        solver = make_solver(tmp_path, net, f"solver_mode: {mode}")
        for seed in range(3):
            feed(solver.net, *random_batch(seed))
            card.reset_counts()
            solver.step(1)
        found.append([solver.net.blobs[top].read() for top in solver.net.outputs])
    assert card.count("waits") == 1
    close(found[1], found[0])


def test_a_layer_that_reads_a_loss_in_mid_step_gets_this_steps(tmp_path):
    doubled = """layer { name: "twice" type: "Power" bottom: "softmax" top: "twice"
                         power_param { scale: 2 } }"""
    solver = make_solver(tmp_path, inputs() + joint_head() + doubled)
    for seed in range(2):
        feed(solver.net, *random_batch(seed))
        solver.step(1)
        blobs = solver.net.blobs
        assert blobs["twice"].read() == 2 * blobs["softmax"].read() > 0


@pytest.mark.parametrize(("dim", "classes"), [(256, 150), (512, 100_000)])
def test_the_layer_moves_only_the_bytes_that_its_rule_needs(tmp_path, dim, classes):
    rows = 65536
    net = inputs((rows, dim)) + center_loss(f"num_output: {classes}")
    solver = make_solver(tmp_path, net)
    labels = np.random.default_rng(0).integers(classes, size=rows)
    feed(solver.net, np.ones((rows, dim), "f"), labels)
    with card.settings(arithmetic=0):
        solver.step(1)  # From the second step on, the layer knows what is wanted.
    solver.net.params["center"][0].data[...] = 0
    feed(solver.net, np.ones((rows, dim), "f"), labels)
    card.reset_counts()
    with card.settings(trace=1):
        solver.step(1)
        wait_for_the_card()
    # A feature is read and its gradient written. A center that the batch has is read,
    # its staged sum is written and read, and the commit reads and writes it.
    needed = 4 * dim * (2 * rows + 5 * len(set(labels)))
    assert 0.99 < (card.count("traffic") - card.count("uploaded")) / needed < 1.07


def test_resnet50_trains_in_11_gb(counting, engine):
    assert peak_of(lambda: trainer(resnet50(128)).solver.step(3)) < 11 * GB


def test_resnet50_infers_in_1_4_gb(counting, engine):
    proto = resnet50(128)
    del proto.layer[-2:]

    def infer():
        with as_file(proto) as path:
            net = caffe.Net(path, caffe.TEST)
        net.share_memory()
        for _ in range(3):
            net.forward()

    assert peak_of(infer) < 1.42 * GB


@pytest.mark.parametrize("pools", [1, 0])
@pytest.mark.parametrize(
    "net",
    [lambda: resnet50(128), lambda: build("lenet++", (4096, 1, 28, 28), 10)],
    ids=["resnet50", "lenet++"],
)
def test_a_net_that_needs_97_percent_of_the_card_trains(counting, engine, net, pools):
    with card.settings(pools=pools, workspace=1):
        wait_for_the_card()
        first = trainer(net())
        first.solver.step(3)
        needed = card.count("memory")
        del first
        with card.settings(capacity=needed / 0.97):
            trainer(net()).solver.step(3)
        too_small = card.settings(capacity=0.9 * needed)
        with too_small, pytest.raises(caffe.Error, match="smaller batch"):
            trainer(net()).solver.step(3)


def test_a_card_without_memory_pools_trains_the_same(engine):
    expected = train(small_net())
    with card.settings(pools=0):
        assert np.array_equal(train(small_net()), expected)


@pytest.mark.parametrize("failed_capture", [0, 1, 2])
def test_graphs_replay_or_fall_back(monkeypatch, failed_capture):
    expected = train(small_net(), steps=4)
    monkeypatch.setenv("CAFFE_ENGINE", "GRAPH")
    card.reset_counts()
    with card.settings(failed_capture=failed_capture):
        assert np.array_equal(train(small_net(), steps=4), expected)
    assert (card.count("replays") > 0) == (failed_capture == 0)


@pytest.mark.parametrize("refused_passes", [1, 2, 4])
def test_a_convolution_that_cudnn_refuses_runs_on_caffes_code(log, refused_passes):
    expected = train(small_net(), steps=1)
    with card.settings(refused_passes=refused_passes):
        close(train(small_net(), steps=1), expected)
    assert "cuDNN has no algorithm" in log.read_text()


def test_bfloat16_follows_the_card_and_not_the_graphs(engine):
    assert caffe._caffe.has_bfloat16()
    floats = train(small_net(), steps=1)
    assert not np.array_equal(train(small_net(), steps=1, precision="BFLOAT16"), floats)
    with card.settings(capability=7):
        assert not caffe._caffe.has_bfloat16()
        assert np.array_equal(train(small_net(), steps=1, precision="BFLOAT16"), floats)


def test_short_threads_leave_no_handles_behind():
    net = trainer(small_net()).net
    net.forward()
    before = card.count("handles")

    def serve():
        caffe.set_mode_gpu()
        net.forward()

    for _ in range(10):
        thread = threading.Thread(target=serve)
        thread.start()
        thread.join()
    # The last thread's own cuBLAS and cuRAND handles may outlive its join.
    assert card.count("handles") <= before + 2


@pytest.mark.parametrize("source", SOURCES)
def test_training_on_card_1_never_opens_card_0(tmp_path, source):
    environment = os.environ | {"SIMULATED_GPU": "taken_card=0"}
    solver = write_job(tmp_path, SOURCES[source])
    done = run_caffe("train", "-solver", solver, "-gpu", "1", env=environment)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("layer_wise", ["true", "false"])
def test_two_cards_give_cudnn_aligned_filters(tmp_path, engine, layer_wise):
    solver = write_job(tmp_path, SOURCES["Batch"], f"layer_wise_reduce: {layer_wise}")
    done = run_caffe("train", "-solver", solver, "-gpu", "0,1")
    assert done.returncode == 0, done.stderr
