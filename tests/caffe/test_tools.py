"""Caffe's command-line tools, from images to a scored model."""

import csv
import itertools
import os
import re
import sys

import lmdb
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image
from reference import Reference
from rig import (
    BIN,
    SOLVERS,
    center_loss,
    centers,
    close,
    data_layer,
    inputs,
    joint_head,
    make_solver,
    random_batch,
    run,
    run_caffe,
    write_images,
    write_lmdb,
    write_solver,
)

import caffe
from caffe.proto import caffe_pb2


def test_train_test_and_time(tmp_path, device):
    x, y = random_batch(0, rows=24)
    layers = data_layer(write_lmdb(tmp_path / "db", x, y), 8) + center_loss()
    solver = write_solver(tmp_path, layers, "max_iter: 3")
    gpu = ["-gpu", "0"] * (device == "gpu")
    reference = Reference(np.zeros((5, 3)))
    for rows in np.split(np.arange(24), 3):
        reference.step(x[rows], y[rows])

    assert run_caffe("train", "-solver", solver, *gpu).returncode == 0
    net, model = tmp_path / "net.prototxt", tmp_path / "run_iter_3.caffemodel"
    close(centers(caffe.Net(net, caffe.TEST, weights=model)), reference.centers)
    log = run_caffe("test", "-model", net, "-weights", model, "-iterations=3", *gpu)
    loss = re.search(r"\] center = (\S+)", log.stderr)[1]
    close(float(loss), reference.batch(x, y).loss)
    assert "center\tbackward" in run_caffe("time", "-model", net, *gpu).stderr


def test_convert_imageset_and_compute_image_mean(tmp_path):
    (tmp_path / "list").write_text("\n".join(write_images(tmp_path, 6)))
    run(BIN / "convert_imageset", "", tmp_path / "list", tmp_path / "db", check=True)
    run(BIN / "compute_image_mean", tmp_path / "db", tmp_path / "mean", check=True)
    mean = caffe_pb2.BlobProto.FromString((tmp_path / "mean").read_bytes())
    rgb = np.mean([Image.open(file) for file in tmp_path.glob("*.png")], axis=0)
    close(caffe.io.blobproto_to_array(mean)[0], rgb.transpose(2, 0, 1)[::-1])


@pytest.fixture
def classifier(tmp_path):
    """A net on 24 records, in batches of 8."""
    source = write_lmdb(tmp_path / "db", *random_batch(0, rows=24))
    return data_layer(source, 8) + joint_head()


def test_extract_features(tmp_path, classifier):
    net = make_solver(tmp_path, classifier).net
    net.save(tmp_path / "model")
    command = "model net.prototxt feature out 3 lmdb"
    run(BIN / "extract_features", *command.split(), cwd=tmp_path, check=True)
    with lmdb.open(str(tmp_path / "out")) as db, db.begin() as records:
        rows = [caffe_pb2.Datum.FromString(r).float_data for _, r in records.cursor()]
    weights, bias = (blob.data for blob in net.params["feature"])
    close(np.array(rows), random_batch(0, rows=24)[0] @ weights.T + bias)


def test_upgrade_tools(tmp_path):
    def upgrade(tool, content):
        (tmp_path / "old").write_bytes(content)
        run(BIN / f"upgrade_{tool}", "old", "new", cwd=tmp_path, check=True)
        return (tmp_path / "new").read_bytes()

    old = b'layers { name: "a" type: INNER_PRODUCT blobs_lr: 2 blobs { data: 7 } }'
    binary = text_format.Parse(old, caffe_pb2.NetParameter()).SerializeToString()
    for net in (
        text_format.Parse(upgrade("net_proto_text", old), caffe_pb2.NetParameter()),
        caffe_pb2.NetParameter.FromString(upgrade("net_proto_binary", binary)),
    ):
        (layer,) = net.layer
        assert (layer.type, layer.param[0].lr_mult) == ("InnerProduct", 2)
        assert layer.blobs[0].data == [7]
    assert upgrade("solver_proto_text", b"solver_type: ADAM") == b'type: "Adam"\n'


def test_draw_net(tmp_path, classifier):
    (tmp_path / "net").write_text(classifier)
    run(BIN / "draw_net", "net", "net.svg", cwd=tmp_path, check=True)
    assert "(CenterLoss)" in (tmp_path / "net.svg").read_text()

    no_graphviz = {**os.environ, "PATH": ""}
    result = run(BIN / "draw_net", "net", "net.svg", cwd=tmp_path, env=no_graphviz)
    assert result.stderr.startswith("Error: ")
    assert "(CenterLoss)" in (tmp_path / "net.svg").read_text()


@pytest.mark.parametrize("writer", ["caffe train", "pycaffe"])
def test_parse_log(tmp_path, classifier, log, writer):
    solver = write_solver(tmp_path, classifier, "max_iter: 8 display: 2")
    if writer == "pycaffe":
        caffe.get_solver(solver).step(8)
    else:
        log.write_text(run_caffe("train", "-solver", solver, check=True).stderr + "\n")
    text = log.read_text()
    assert re.search(r"(?m)^I\d{4} [\d:.]+ +\d+ solver.cpp:\d+\] Iteration 0", text)

    assert run(BIN / "parse_log", log, tmp_path).stderr == ""
    rows = list(csv.DictReader((tmp_path / "log.train").read_text().splitlines()))
    columns = {name: [float(row[name]) for row in rows] for name in rows[0]}
    assert columns["NumIters"] == [0, 2, 4, 6]
    assert columns["center"] == list(map(float, re.findall(r"center = (\S+)", text)))


def test_parse_log_of_another_file(tmp_path):
    (tmp_path / "notes").write_text("Not a log.\n")
    result = run(BIN / "parse_log", tmp_path / "notes", tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert "has no line from a solver" in result.stderr


@pytest.mark.parametrize(
    ("before", "on_stderr", "in_file"),
    [
        ("pass", True, None),
        ("caffe.log_to_file('mine')", False, "mine"),
        ("caffe.init_log()", False, "caffe.INFO"),
    ],
)
def test_log_goes_back_where_it_went(tmp_path, before, on_stderr, in_file):
    code = f"""import caffe; from caffe._caffe import _push_log, _pop_log; {before}
_push_log('outer'); _push_log('inner'); caffe.log('one'); _pop_log()
caffe.log('two'); _pop_log(); caffe.log('three')"""
    environment = {**os.environ, "GLOG_log_dir": str(tmp_path)}
    result = run(sys.executable, "-c", code, cwd=tmp_path, env=environment, check=True)

    def words(text):
        return re.findall(r"\d\] (\w+)\n", text)

    assert words((tmp_path / "inner").read_text()) == ["one"]
    assert words((tmp_path / "outer").read_text()) == ["two"]
    assert words(result.stderr) == ["three"] * on_stderr
    if in_file:
        assert words((tmp_path / in_file).read_text()) == ["three"]


def peak_bytes(*statements):
    """How far these raise the peak memory of a process that has imported caffe."""
    code = f"""if True:
        import caffe, re
        def peak():
            status = open("/proc/self/status").read()
            return int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])
        before = peak()
        {"; ".join(statements)}
        print(peak() - before)"""
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    return 1024 * int(
        run(sys.executable, "-c", code, env=environment, check=True).stdout
    )


@pytest.mark.parametrize(
    ("phase", "least", "most"), [("TEST", 2, 6), ("TRAIN", 12, 20)]
)
def test_shared_memory_keeps_only_what_a_pass_needs(tmp_path, phase, least, most):
    """Inference keeps none of the 12 stages' blobs, and training one of each."""
    layers = inputs((16, 16, 128, 128), (16,)) + 'layer { type: "Silence" bottom: "y" }'
    for bottom, top in itertools.pairwise("xabcdefghijkl"):
        layers += f"""
        layer {{ name: "{top}" type: "Convolution" bottom: "{bottom}" top: "{top}"
                 convolution_param {{ num_output: 16 kernel_size: 1 }} }}
        layer {{ type: "BatchNorm" bottom: "{top}" top: "{top}" }}
        layer {{ type: "ReLU" bottom: "{top}" top: "{top}" }}"""
    (path := tmp_path / "net.prototxt").write_text(layers)
    used = peak_bytes(
        f"net = caffe.Net({str(path)!r}, caffe.{phase})",
        "net.share_memory()",
        "net.forward()",
    )
    assert least < used / (16 << 20) < most


@pytest.mark.parametrize("kind", SOLVERS)
def test_memory_is_one_table(tmp_path, kind):
    layers = inputs((8, 256)) + center_loss("num_output: 200000")
    solver = write_solver(tmp_path, layers, "test_iter: 1 test_interval: 1", kind)
    used = peak_bytes(
        f"solver = caffe.get_solver({str(solver)!r})",
        "solver.step(3)",
        'solver.net.params["center"][0].data[...] = 1',
    )
    assert 0.9 < used / (200000 * 256 * 4) < 1.3
