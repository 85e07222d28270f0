"""An ONNX file becomes a run that computes what PyTorch and ONNX Runtime do."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from samples import pattern, run_cli
from torch import nn
from torch_nets import FAMILIES, SIZE, Apply, made, pooled, to_onnx, unit, vit

import centerloss
from centerloss import Error, Model
from centerloss.interchange.onnx_import import import_onnx
from centerloss.nets.filling import filled_net
from centerloss.nets.frozen import holds_graph
from centerloss.nets.layers import is_fixed

IMAGES = np.stack([pattern(kind, 0, 24)[:, : SIZE[1]] for kind in range(5)])
GIVEN = {"mean": [124, 116, 104], "scale": [0.017, 0.018, 0.02], "rgb": True}
INPUTS = ((IMAGES - GIVEN["mean"]) * GIVEN["scale"]).transpose(0, 3, 1, 2).astype("f4")


def close(found, expected):
    found, expected = (np.reshape(x, (len(x), -1)) for x in (found, expected))
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max())


def in_torch(net):
    return net(torch.from_numpy(INPUTS)).detach().numpy()


def in_runtime(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: inputs})


def kinds(model):
    return [layer.type for layer in model.run.deploy().layer]


@pytest.mark.parametrize(
    ("opset", "dynamo"), [(11, False), (20, False), (20, True)], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_in_and_out_again(tmp_path, family, opset, dynamo):
    if dynamo:
        pytest.importorskip("onnxscript")
    net = made(FAMILIES[family])
    path = to_onnx(net, tmp_path / "net.onnx", opset, dynamo)
    (expected,) = in_runtime(path, INPUTS)
    close(expected, in_torch(net))
    model = import_onnx(path, tmp_path / "run", **GIVEN)
    assert "Python" not in kinds(model)
    close(model.embed(IMAGES), expected)
    model.export(tmp_path / "out")
    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)
    close(in_runtime(tmp_path / "out/model.onnx", IMAGES)[0], expected)
    again = import_onnx(tmp_path / "out/model.onnx", tmp_path / "again")
    assert "Python" not in kinds(again)
    close(again.embed(IMAGES), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_pytorchs(tmp_path, family):
    """With BatchNorm left unfolded, each parameter has a blob of the same values."""
    net = made(FAMILIES[family])
    path = to_onnx(net, tmp_path / "net.onnx", 16, do_constant_folding=False)
    model = import_onnx(path, tmp_path / "run", mean=0, scale=1, rgb=False)
    proto = model.run.deploy()
    proto.force_backward = True
    proto.layer[0].input_param.shape[0].dim[0] = len(INPUTS)
    ours = filled_net(proto, model.layer_weights, path)
    images = torch.from_numpy(INPUTS).requires_grad_()
    pull = torch.randn_like(features := net(images))
    features.backward(pull)
    ours.forward(data=INPUTS)
    close(ours.backward(feature=pull.flatten(1).numpy())["data"], images.grad.numpy())

    def key(values):
        return np.sort(values[values != 0]).tobytes()

    trained = [x.name for x in proto.layer if not is_fixed(x) and x.name in ours.params]
    blobs = {key(b.data): b for name in trained for b in ours.params[name]}
    for name, theirs in net.named_parameters():
        blob, expected = blobs[key(theirs.detach().numpy())], theirs.grad.numpy()
        found = blob.diff[blob.data != 0]  # Uneven padding adds zeros to a filter.
        limit = 1e-4 * np.abs(expected).max() + 1e-6
        np.testing.assert_allclose(found, expected.ravel(), 0, limit, err_msg=name)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("spelled_out", {"HardSwish": 4, "HardSigmoid": 1, "Clip": 0, "Power": 0}),
        ("efficientnet", {"Swish": 4, "Sigmoid": 1, "Scale": 1, "Eltwise": 1}),
        ("convnext", {"LayerNorm": 4, "GELU": 1, "GELUTanh": 1, "Scale": 2}),
        ("shufflenet", {"ShuffleChannel": 2, "Slice": 2, "Convolution": 3}),
    ],
)
def test_what_is_spelled_out_becomes_one_layer(tmp_path, family, expected):
    path = to_onnx(made(FAMILIES[family]), tmp_path / "net.onnx", 13, batch=1)
    found = kinds(import_onnx(path, tmp_path / "run", **GIVEN))
    assert {kind: found.count(kind) for kind in expected} == expected


def test_a_keras_net_with_its_channels_last(tmp_path):
    random = np.random.default_rng(0)
    constants = {"w": random.normal(0, 0.01, (5, 3, 4, 3)), "m": [120, 110, 100]}
    same = {"auto_pad": "SAME_UPPER", "strides": [2, 2]}
    nodes = [
        helper.make_node("Cast", ["x"], ["a"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Sub", ["a", "m"], ["b"]),
        helper.make_node("Transpose", ["b"], ["c"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["c", "w"], ["d"], **same),
        helper.make_node("HardSigmoid", ["d"], ["e"]),
        helper.make_node("AveragePool", ["e"], ["y"], kernel_shape=[3, 3], **same),
    ]
    graph = helper.make_graph(
        nodes,
        "net",
        [
            helper.make_tensor_value_info(
                "x", onnx.TensorProto.UINT8, ["N", "H", "W", 3]
            )
        ],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.float32(v), k) for k, v in constants.items()],
    )
    versions = {"opset_imports": [helper.make_opsetid("", 15)], "ir_version": 8}
    onnx.save(helper.make_model(graph, **versions), path := tmp_path / "net.onnx")
    with pytest.raises(Error, match="pass --size"):
        import_onnx(path, tmp_path / "run", rgb=True)
    model = import_onnx(path, tmp_path / "run", rgb=True, size=SIZE[::-1])
    assert "Python" not in kinds(model)
    close(model.embed(IMAGES), in_runtime(path, IMAGES)[0])


def test_a_classifier_comes_along(tmp_path):
    body = nn.Sequential(unit(3, 8, 3, then=nn.ReLU()), pooled())
    net = made(lambda: nn.Sequential(body, nn.Linear(8, 3), nn.Softmax(1)))
    path, run = to_onnx(net, tmp_path / "net.onnx"), tmp_path / "run"
    options = ["--mean", "124,116,104", "--scale", "0.017,0.018,0.02", "--rgb"]
    feature = "/0/0.1/0.1.1/Flatten_output_0"
    assert feature in run_cli("import", path, run, *options, status=1).stderr
    (names := tmp_path / "names").write_text("a\nb\nc\n")
    run_cli("import", path, run, *options, "--feature", feature, "--classes", names)
    model = Model(run)
    close(model.embed(IMAGES), in_torch(body))
    model.export(tmp_path / "out")
    again = import_onnx(tmp_path / "out/model.onnx", tmp_path / "again")
    for each in (model, again):
        ranked = each.predict(IMAGES, top=3)
        found = [
            [p.probability for p in sorted(r, key=lambda p: p.name)] for r in ranked
        ]
        assert each.classes == ["a", "b", "c"]
        close(found, in_torch(net))


@pytest.mark.parametrize(("batch", "dynamo"), [(None, False), (2, False), (None, True)])
def test_a_transformer_runs_frozen(tmp_path, photos, caplog, batch, dynamo):
    if dynamo:
        pytest.importorskip("onnxscript")
    net, run = made(vit), tmp_path / "run"
    path = to_onnx(net, tmp_path / "net.onnx", batch=batch, dynamo=dynamo)
    with pytest.raises(Error, match=r"\[30, 8\] for each image. --token"):
        import_onnx(path, run, **GIVEN)
    with caplog.at_level("INFO", "centerloss"):
        digest = import_onnx(path, run, **GIVEN, token=1).digest
    assert "will run frozen: no layer can train its " in caplog.text
    assert import_onnx(path, run, **GIVEN, token=0, overwrite=True).digest != digest
    path.unlink()
    run, expected = shutil.move(run, tmp_path / "moved"), in_torch(net)[:, 0]
    assert holds_graph(Model(run).run.deploy().layer)
    close(Model(run).embed(IMAGES), expected)
    assert centerloss.calibrate(run, photos / "new", far=0.25).threshold < 1
    run_cli("export", run, tmp_path / "out")
    files = {file.name: file.read_bytes() for file in (tmp_path / "out").glob("[!.]*")}
    assert {name for name in files if ".py" not in name} == {"model.json", "model.onnx"}
    assert b"torch_nets.py" not in files["model.onnx"]
    close(in_runtime(tmp_path / "out/model.onnx", IMAGES[:2])[0], expected[:2])
    (graph,) = run.glob("frozen-*.onnx")
    graph.unlink()
    missing = run_cli(
        "embed", run, photos / "new", "--out", tmp_path / "f.npy", status=1
    )
    assert graph.name in missing.stderr


def test_a_graph_that_mixes_its_images_is_refused(tmp_path):
    net = made(lambda: nn.Sequential(pooled(), Apply(lambda x: x - x.mean(0))))
    with pytest.raises(Error, match="other images in its batch"):
        import_onnx(to_onnx(net, tmp_path / "net.onnx"), tmp_path / "run", **GIVEN)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "net.onnx"
    return to_onnx(made(FAMILIES["mobilenet_v2"]), path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rgb": None}, "Pass --rgb or --bgr:"),
        ({"mean": None, "scale": None}, "Pass --mean, --scale:"),
        ({"feature": "fc5"}, "pass --feature with one of the tensors"),
        ({"token": 0}, "--token is for a tensor of tokens"),
        ({"classes": ["a"]}, "has 0 classes"),
    ],
)
def test_nothing_is_guessed(small, tmp_path, changes, message):
    with pytest.raises(Error, match=message):
        import_onnx(small, tmp_path / "run", **GIVEN | changes)
    assert not (tmp_path / "run").exists()


def test_damaged_files_are_refused_by_name(small, tmp_path):
    whole, cut, unsorted = small.read_bytes(), onnx.load(small), onnx.load(small)
    cut.graph.initializer[0].raw_data = b"1234"
    del unsorted.graph.node[0]
    broken = cut.SerializeToString(), unsorted.SerializeToString()
    for content in (b"", b"<html>Not found", whole[: len(whole) // 2], *broken):
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(Error, match=r"bad\.onnx is damaged"):
            import_onnx(tmp_path / "bad.onnx", tmp_path / "run", **GIVEN)


@pytest.mark.parametrize("place", ["../w", "{}/w", "link", "absent"])
def test_weights_must_lie_in_the_files_folder(small, tmp_path, place):
    apart = {"save_as_external_data": True, "location": "w", "size_threshold": 0}
    onnx.save(onnx.load(small), tmp_path / "net.onnx", **apart)
    import_onnx(tmp_path / "net.onnx", tmp_path / "sound", **GIVEN)
    model = onnx.load(tmp_path / "net.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = place.format(tmp_path)
    (folder := tmp_path / "inner").mkdir()
    (folder / "link").symlink_to(tmp_path / "w")
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    reason = "missing" if place == "absent" else "outside its folder"
    with pytest.raises(Error, match=rf"net\.onnx keeps weights in .*{reason}"):
        import_onnx(folder / "net.onnx", tmp_path / "run", **GIVEN)
