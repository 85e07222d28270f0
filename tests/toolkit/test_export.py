"""An export gives `embed`'s features in other runtimes, from the original files."""

import json
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from samples import TINY, pattern, run_cli

import caffe
import centerloss
from caffe import layers as L
from centerloss import Error, Model
from centerloss.interchange.export import graph

SHORT = TINY | {"steps": 9}
ALONE = """if True:
    import sys
    sys.modules.update(caffe=None, centerloss=None)  # Importing either now fails.
    sys.path.insert(0, sys.argv[1])
    import numpy, onnxruntime, prepare
    session = onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx")
    feature, scores = session.run(None, {"images": prepare.load(sys.argv[2:])})
    numpy.savez(sys.argv[1] + "/found", feature=feature, scores=scores)"""


def close(found, expected):
    assert np.abs(expected).max() > 0.01
    scale = max(1, np.abs(expected).max())
    np.testing.assert_allclose(found.reshape(expected.shape), expected, 0, 1e-4 * scale)


def best(model, images):
    return [model.classes.index(found[0].name) for found in model.predict(images)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    names = [folder / name for name in ("a.png", "b.jpg", "c.bmp")]
    for kind, name in enumerate(names):
        Image.fromarray(pattern(kind, 0)).resize((70 + 9 * kind, 50)).save(name)
    return names


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        ({"backbone": "convnet"}, {"size": (46, 57)}),
        ({"backbone": "convnet", "neck": True}, {"size": (7, 12), "fit": "crop"}),
        ({"backbone": "lenet++", "loss": "arcface"}, {"size": 28, "fit": "glyph"}),
        ({"backbone": "mlp", "loss": "center+triplet"}, {"size": 8, "colour": False}),
        ({"backbone": "resnet18", "weights": "none"}, {"size": (38, 33)}),
        # On last maps of one pixel, BatchNorm would magnify any runtime's rounding.
        ({"backbone": "resnet50", "weights": "none", "rate": 1e-4}, {"size": 64}),
    ],
    ids=lambda values: "-".join(map(str, values.values())),
)
def test_other_runtimes_give_the_same(photos, files, tmp_path, settings, format):
    data = centerloss.convert(photos / "new", tmp_path / "data", **format)["all"]
    model, out = (
        centerloss.train(data, tmp_path / "run", **SHORT | settings),
        tmp_path / "out",
    )
    model.export(out)
    features = model.embed(files)
    has_centers = "neck" not in settings and "centers" in model.tables
    assert (out / "centers.npy").exists() == has_centers
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    subprocess.run([sys.executable, "-c", ALONE, out, *files], check=True)
    found = np.load(out / "found.npz")
    close(found["feature"], features)
    assert found["scores"].argmax(axis=1).tolist() == best(model, files)

    about = json.loads((out / "model.json").read_text())
    pixels = np.stack([model.run.format.load(file) for file in files])
    inputs = (pixels - np.reshape(about["mean"], (-1, 1, 1))) * about["scale"]
    net = caffe.Net(
        out / "deploy.prototxt", caffe.TEST, weights=out / "model.caffemodel"
    )
    assert not {"Normalize", "Classifier"} & {layer.type for layer in net.layers}
    net.blobs["data"].reshape(*inputs.shape)
    net.forward(data=inputs)
    close(net.blobs[about["feature"]].data, features)
    if "classifier" in net.blobs:
        close(net.blobs["classifier"].data, found["scores"])
    if "loss" not in settings:  # OpenCV 4 lacks the Reduction in a unit length.
        paths = (str(out / name) for name in ("deploy.prototxt", "model.caffemodel"))
        net = cv2.dnn.readNetFromCaffe(*paths)
        net.setInput(inputs.astype(np.float32))
        close(net.forward(net.getLayerNames()[-1]), softmax(found["scores"]))


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)


def test_it_carries_its_classes_threshold_and_centers(run_copy, photos, tmp_path):
    threshold = centerloss.calibrate(run_copy, photos / "new", far=0.25).threshold
    run_cli("export", run_copy, tmp_path / "out")
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    carried, model = session.get_modelmeta().custom_metadata_map, Model(run_copy)
    assert json.loads(carried["classes"]) == model.classes
    assert json.loads(carried["threshold"]) == threshold
    assert json.loads(carried["similarity"]) == "cosine"
    np.testing.assert_equal(
        np.load(tmp_path / "out/centers.npy"), model.centers.vectors
    )
    for file in (tmp_path / "out").iterdir():
        for folder in (tmp_path, photos):
            assert folder.name.encode() not in file.read_bytes(), file
    run_cli("export", run_copy, tmp_path / "out", "--overwrite", "--threshold", 0.25)
    about = json.loads((tmp_path / "out/model.json").read_text())
    assert about["threshold"] == 0.25 and "far" not in about


def test_vectors_and_constants_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "INLINE_BYTES", 2000)
    vectors = np.random.default_rng(0).normal(size=(60, 300)).astype(np.float32)
    data = centerloss.convert((vectors, np.arange(60) % 3), tmp_path / "data")["all"]
    model = centerloss.train(data, tmp_path / "run", backbone="mlp", **SHORT)
    model.export(tmp_path / "out")
    assert (tmp_path / "out/model.onnx.data").stat().st_size > 4000
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    close(session.run(["feature"], {"vectors": vectors})[0], model.embed(vectors))


def test_a_layer_without_operators_is_refused_by_name(data, tmp_path):
    def backbone(net, images):
        net.evened = L.MVN(images)
        net.feature = L.InnerProduct(
            net.evened, num_output=4, weight_filler={"type": "xavier"}
        )
        return net.feature

    model = centerloss.train(data, tmp_path / "run", backbone=backbone, steps=2)
    with pytest.raises(Error, match=r"evened \(MVN\).*--no-onnx"):
        model.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    run_cli("export", model.run.path, tmp_path / "out", "--no-onnx")
    assert "MVN" in (tmp_path / "out/deploy.prototxt").read_text()
