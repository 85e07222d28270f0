"""An export gives `embed`'s features in other runtimes, from the original files."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from samples import TINY, pattern, run_cli
from torch_nets import Apply, made, to_onnx, unit

import caffe
import centerloss
from caffe import layers as L
from centerloss import Error, Model
from centerloss.interchange.export import graph
from centerloss.interchange.onnx_import import import_onnx
from centerloss.metrics.arrays import similarities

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
    again = import_onnx(tmp_path / "out/model.onnx", tmp_path / "again")
    close(again.embed(vectors), model.embed(vectors))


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


@pytest.fixture(scope="module")
def wide(data, tmp_path_factory):
    """Wide enough for its weights to be most of its file."""
    out = tmp_path_factory.mktemp("wide") / "run"
    return centerloss.train(data, out, **TINY | {"width": 32, "feature_width": 32})


def planes(model, files):
    pixels = np.stack([model.run.format.load(file) for file in files])
    return np.ascontiguousarray(pixels[:, ::-1], np.float32)


def test_a_float_input_needs_no_preamble(wide, files, tmp_path):
    run_cli("export", wide.run.path, tmp_path / "out", "--input", "float")
    path = tmp_path / "out/model.onnx"
    used = {node.op_type for node in onnx.load(path).graph.node}
    assert not used & {"Cast", "Transpose", "Gather"}
    session = onnxruntime.InferenceSession(path)
    close(session.run(None, {"images": planes(wide, files)})[0], wide.embed(files))
    close(import_onnx(path, tmp_path / "again").embed(files), wide.embed(files))


def test_ncnn_runs_a_float_export(wide, files, tmp_path):
    ncnn = pytest.importorskip("ncnn")
    if not (pnnx := importlib.util.find_spec("pnnx")):
        pytest.skip("pnnx, ncnn's converter, is not installed")
    wide.export(out := tmp_path / "out", input="float")
    converter = Path(pnnx.origin).with_name("pnnx")
    command = [converter, "model.onnx", "inputshape=[1,3,16,16]", "fp16=0"]
    subprocess.run(command, cwd=out, check=True, capture_output=True)
    net = ncnn.Net()
    for kind in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{kind}", False)
    assert net.load_param(str(out / "model.ncnn.param")) == 0
    assert net.load_model(str(out / "model.ncnn.bin")) == 0
    with net.create_extractor() as extractor:
        image = planes(wide, files)[0]
        extractor.input("in0", ncnn.Mat(image).clone())
        close(np.array(extractor.extract("out0")[1]), wide.embed(files)[0])


@pytest.mark.parametrize("input", ["uint8", "float"])
def test_smaller_copies(wide, data, photos, tmp_path, input):
    options = ["--int8", data / "train", "--fp16", "--input", input, "--threshold", 0.5]
    said = run_cli("export", wide.run.path, out := tmp_path / "out", *options).stderr
    about = json.loads((out / "model.json").read_text())
    images, whole = photos / "known/test", (out / "model.onnx").stat().st_size
    for kind, share, least in (("fp16", 0.52, 0.9999), ("int8", 1 / 3, 0.99)):
        path = out / f"model.{kind}.onnx"
        assert path.stat().st_size == about[kind]["bytes"] < share * whole
        assert f"{about[kind]['cosine']:.4f} on average" in said
        carried = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        assert json.loads(carried["threshold"]) is None
        model = import_onnx(path, tmp_path / kind)
        found, expected = model.embed(images), wide.embed(images)
        assert least < similarities(found, expected).mean()
        assert np.abs(found - expected).max() > 1e-4  # It is what will ship that runs.
        assert model.classes == wide.classes
        assert best(model, images) == best(wide, images)


def test_int8_keeps_activations_that_it_would_ruin(data, tmp_path, caplog):
    """One channel of a map is vastly larger than the others, as in transformers."""

    def build():
        spike = torch.tensor([1e3] + [0] * 7).reshape(8, 1, 1)
        parts = unit(3, 8, 3), Apply(lambda x: x + spike), unit(8, 8, groups=8)
        return torch.nn.Sequential(*parts, Apply(lambda x: x[:, 1:].flatten(1)))

    path = to_onnx(made(build), tmp_path / "net.onnx")
    model = import_onnx(path, tmp_path / "run", mean=128, scale=0.02, rgb=True)
    images = np.stack([pattern(kind, 0) for kind in range(16)])
    with caplog.at_level("INFO", "centerloss"):
        model.export(tmp_path / "out", int8=images)
    assert "only the weights are in int8" in caplog.text
    small = import_onnx(tmp_path / "out/model.int8.onnx", tmp_path / "small")
    assert similarities(small.embed(images), model.embed(images)).min() > 0.99
