"""A run's folder, in today's format and in version 1, and its caffemodel."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import caffe
import centerloss
from caffe.proto import caffe_pb2
from centerloss import Error, Model
from centerloss.nets.weights import copy_with, read_weights
from centerloss.run import Run

VERSION1 = {"width": 2, "feature_width": 4, "batch_size": 5, "steps": 30}


@pytest.fixture
def version1(tmp_path):
    """Photos, data, an unfinished run and a comparison, as release 0.1 wrote them."""
    with tarfile.open(Path(__file__).with_name("version1_runs.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


def test_a_version1_run_opens_resumes_and_scores_the_same(version1, tmp_path):
    def check(model, expected):
        found = {
            "features": model.embed(tmp_path / "photos/test/c0"),
            "centers": model.centers.vectors,
            "scatter": centerloss.evaluate(model, data)["trained"]["scatter"],
        }
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=1e-4)

    data, run = tmp_path / "data", tmp_path / "unfinished"
    check(Model(run), version1["stopped"])
    check(centerloss.train(data, run, resume=True), version1["resumed"])


def test_version2_runs_open_resume_and_claim_no_more_than_they_recorded(tmp_path):
    with tarfile.open(Path(__file__).with_name("version2_runs.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    data, expected = tmp_path / "data", np.load(tmp_path / "resumed.npy")
    model = centerloss.train(data, tmp_path / "run", resume=True, steps=6)
    np.testing.assert_allclose(model.centers.vectors, expected, rtol=1e-3, atol=1e-4)
    assert model.run.recipe.augment == ("mirror",)
    assert model.run.history_known and model.run.made_in == 2
    assert not Run.open(tmp_path / "tuned").history_known

    out, settings = tmp_path / "comparison", VERSION1 | {"steps": 3}
    written = (out / "lambda-0-seed-0/model.caffemodel").stat().st_mtime_ns
    centerloss.compare(out, data, lambdas=[0], augment="mirror", **settings)
    assert (out / "lambda-0-seed-0/model.caffemodel").stat().st_mtime_ns == written


def test_a_version1_comparison_reuses_its_runs(version1, tmp_path):
    out = tmp_path / "comparison"
    model = out / "lambda-0.03-seed-0/model.caffemodel"
    written = model.stat().st_mtime_ns
    lambdas = [0, 0.03, 0.1]
    result = centerloss.compare(out, tmp_path / "photos", lambdas=lambdas, **VERSION1)
    assert model.stat().st_mtime_ns == written
    for found, then in zip(result["summary"][:2], version1["comparison"], strict=True):
        for name in ("accuracy", "scatter"):
            expected = pytest.approx(then["figures"][name]["mean"], 1e-4)
            assert found["figures"][name]["mean"] == expected
    added = Run.open(out / "lambda-0.1-seed-0").recipe
    assert replace(added, loss_weight=0.03) == Run.open(model.parent).recipe


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_mapped_weights_are_caffes_own(trained, tmp_path, save):
    run, path = Run.open(trained), tmp_path / "model"

    def load(weights):
        return caffe.Net(str(trained / "deploy.prototxt"), caffe.TEST, weights=weights)

    net = load(str(run.model))
    getattr(net, save)(str(path))
    expected = {name: [b.data for b in blobs] for name, blobs in net.params.items()}
    np.testing.assert_equal(read_weights(path), expected)
    np.testing.assert_equal(run.rows("classifier", path), tuple(expected["classifier"]))
    with pytest.raises(Error, match="no layer center_loss"):
        run.rows("centers", path)

    copy_with(path, path, {"classifier": {1: np.arange(7)}})
    assert load(str(path)).params["classifier"][1].data.tolist() == list(range(7))
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(Error, match="damaged"):
        read_weights(path)


def test_old_layers_and_double_precision_are_read(tmp_path):
    blob = {"num": 1, "channels": 1, "height": 2, "width": 1, "double_data": [3, 4]}
    model = caffe_pb2.NetParameter(layers=[{"name": "ip", "blobs": [blob]}])
    (tmp_path / "old").write_bytes(model.SerializeToString())
    assert read_weights(tmp_path / "old")["ip"][0].tolist() == [[[[3], [4]]]]


def test_the_backbone_leaves_out_the_classifier(trained):
    run = Run.open(trained)
    names = [layer.name for layer in run.deploy().layer]
    assert [layer.name for layer in run.backbone().layer] == names[:-2]
    assert names[-3:] == ["feature", "classifier", "prob"]
