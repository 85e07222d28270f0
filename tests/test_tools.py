"""Caffe's command-line tools, from images to a scored model."""

import re
import sys

import numpy as np
import pytest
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


@pytest.mark.parametrize("kind", SOLVERS)
def test_memory_is_one_table(tmp_path, kind):
    layers = inputs((8, 256)) + center_loss("num_output: 200000")
    solver = write_solver(tmp_path, layers, "test_iter: 1 test_interval: 1", kind)
    code = f"""if True:
        import caffe, re
        def peak():
            status = open("/proc/self/status").read()
            return int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])
        before = peak()
        solver = caffe.get_solver({str(solver)!r})
        solver.step(3)
        solver.net.params["center"][0].data[...] = 1
        print((peak() - before) * 1024 / (200000 * 256 * 4))"""
    assert 0.9 < float(run(sys.executable, "-c", code, check=True).stdout) < 1.3
