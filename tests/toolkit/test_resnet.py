"""Imported weights against PyTorch, and exported ones against OpenCV."""

import json
import re

import cv2
import numpy as np
import pytest
import safetensors.numpy
import torch
from samples import write_folders
from torch.nn import functional as F

import centerloss
from centerloss import Error
from centerloss.data.batches import read_pixels

BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


def random_resnet(backbone, width):
    """Tensors under torchvision's names."""
    random, tensors = np.random.default_rng(0), {}

    def add(conv, norm, inputs, outputs, kernel):
        shape = outputs, inputs, kernel, kernel
        tensors[f"{conv}.weight"] = random.normal(size=shape) / kernel / inputs**0.5
        for name in ("weight", "running_var"):
            tensors[f"{norm}.{name}"] = random.uniform(0.5, 1.5, outputs)
        for name in ("bias", "running_mean"):
            tensors[f"{norm}.{name}"] = random.normal(0, 0.2, outputs)

    add("conv1", "bn1", 3, width, 7)
    tensors["bn1.running_var"][0] = 1e-5  # So that epsilon matters.
    inputs = width
    for stage, count in enumerate(BLOCKS[backbone]):
        inner = width << stage
        shapes = [(inner, 3), (inner, 3)]
        if backbone == "resnet50":
            shapes = [(inner, 1), (inner, 3), (4 * inner, 1)]
        for block in range(count):
            name, outputs = f"layer{stage + 1}.{block}", shapes[-1][0]
            if inputs != outputs:
                add(f"{name}.downsample.0", f"{name}.downsample.1", inputs, outputs, 1)
            for i, (outputs, kernel) in enumerate(shapes, 1):
                add(f"{name}.conv{i}", f"{name}.bn{i}", inputs, outputs, kernel)
                inputs = outputs
    tensors["fc.weight"] = random.normal(size=(5, inputs))
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def torch_features(tensors, rgb):
    """torchvision's ResNet, up to its pooled features, in float64."""
    t = {name: torch.from_numpy(values).double() for name, values in tensors.items()}

    def conv_bn(x, conv, norm, stride=1):
        weight = t[f"{conv}.weight"]
        x = F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(t[f"{norm}.{name}"] for name in names))

    x = conv_bn(torch.from_numpy(rgb.copy()).double(), "conv1", "bn1", 2)
    x = F.max_pool2d(x.relu(), 3, 2, 1)
    for name in sorted({key[:8] for key in t if key.startswith("layer")}):
        stride = 2 if name.endswith(".0") and name != "layer1.0" else 1
        strides = (1, stride, 1) if f"{name}.conv3.weight" in t else (stride, 1)
        y = x
        for i, step in enumerate(strides, 1):
            y = conv_bn(
                y.relu() if i > 1 else y, f"{name}.conv{i}", f"{name}.bn{i}", step
            )
        if f"{name}.downsample.0.weight" in t:
            x = conv_bn(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + y).relu()
    return x.mean(dim=(2, 3)).numpy()


def imported(folder, weights, size, colour, **settings):
    """The net as training starts from it, its images, and those as the net's input."""
    write_folders(folder / "in", range(2), range(2), size=32)
    data = centerloss.convert(folder / "in", folder / "data", size=size, colour=colour)[
        "all"
    ]
    options = {"weights": weights, "steps": 1, "batch_size": 2, **settings}
    centerloss.train(data, folder / "run", **options)
    model = centerloss.Model(folder / "run", weights=folder / "run/initial.caffemodel")
    pixels = read_pixels(data.source(), np.arange(len(data)), data.format)
    inputs = (pixels - np.array(data.mean)[:, None, None]) / data.std
    return model, data, inputs.astype(np.float32)


def relative_error(found, expected):
    assert np.abs(expected).max() > 0.1
    return np.abs(found - expected).max() / np.abs(expected).max()


def assert_matches_pytorch_and_opencv(tensors, model, data, inputs, folder):
    features = model.embed(data)
    rgb = np.broadcast_to(inputs[:, ::-1], (len(inputs), 3, *inputs.shape[2:]))
    assert relative_error(features, torch_features(tensors, rgb)) < 1e-4
    model.export(folder)
    assert "round_mode" not in (folder / "deploy.prototxt").read_text()
    net = cv2.dnn.readNetFromCaffe(
        str(folder / "deploy.prototxt"), str(folder / "model.caffemodel")
    )
    net.setInput(inputs)
    blob = json.loads((folder / "model.json").read_text())["feature"]
    assert relative_error(net.forward(blob), features) < 1e-4


@pytest.mark.parametrize(
    ("backbone", "size", "colour"),
    [("resnet50", 120, False), ("resnet50", (50, 64), True), ("resnet18", 61, True)],
)
def test_imported_features_match(tmp_path, backbone, size, colour):
    tensors, path = random_resnet(backbone, 4), tmp_path / "w.safetensors"
    safetensors.numpy.save_file(tensors, path)
    parts = imported(tmp_path, path, size, colour, backbone=backbone, width=4)
    assert_matches_pytorch_and_opencv(tensors, *parts, tmp_path / "export")


def test_the_default_weights_match_if_they_have_been_downloaded(tmp_path):
    from huggingface_hub import try_to_load_from_cache

    name = centerloss.Recipe.create(backbone="resnet50").weights
    path = try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(path, str):
        pytest.skip(f"{name} is not in the Hugging Face cache")
    parts = imported(tmp_path, path, 120, False, backbone="resnet50")
    tensors = safetensors.numpy.load_file(path)
    assert_matches_pytorch_and_opencv(tensors, *parts, tmp_path / "export")


def test_transformers_names_load_the_same_weights(tmp_path):
    from centerloss.nets.pretrained import starting_weights

    def rename(key):
        key = re.sub(r"^(conv|bn)1", r"resnet.embedder.embedder.\1", key)
        key = re.sub(
            r"^layer(\d)",
            lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers",
            key,
        )
        key = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", key)
        key = key.replace("downsample.0", "shortcut.conv").replace(
            "downsample.1", "shortcut.bn"
        )
        return key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")

    tensors = random_resnet("resnet50", 2)
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors")
    renamed = {rename(key): values for key, values in tensors.items()}
    safetensors.numpy.save_file(renamed, tmp_path / "model.safetensors")
    np.testing.assert_equal(
        *(
            starting_weights(centerloss.Recipe("resnet50", weights=path), 3).weights
            for path in (tmp_path, tmp_path / "a.safetensors")
        )
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: random_resnet("resnet18", 4), "another kind"),
        (lambda t: random_resnet("resnet50", 2), "has the shapes"),
        (lambda t: t | {"layer1.0.se.fc1.weight": t["fc.weight"]}, "another kind"),
        (lambda t: t | {"layer3.6.conv1.weight": t["conv1.weight"]}, "another kind"),
        (lambda t: {k: v for k, v in t.items() if "layer4.2" not in k}, "another kind"),
        (lambda t: {"encoder.weight": t["fc.weight"]}, "not a plain ResNet"),
    ],
)
def test_other_weights_are_refused(data, tmp_path, change, message):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file(change(random_resnet("resnet50", 4)), path)
    with pytest.raises(Error, match=message):
        centerloss.train(
            data, tmp_path / "run", backbone="resnet50", width=4, weights=path
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "config", [{"architecture": "resnetblur50"}, {"downsample_in_bottleneck": True}]
)
def test_resnets_that_only_look_plain_are_refused(data, tmp_path, config):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(random_resnet("resnet50", 2), path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = {"backbone": "resnet50", "width": 2, "weights": path}
    with pytest.raises(Error, match="not a plain ResNet"):
        centerloss.train(data, tmp_path / "run", **settings)
