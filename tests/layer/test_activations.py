"""The activations and LayerNorm against PyTorch, by the engine and as plain layers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from rig import close, inputs, make_net

FUNCTIONS = {
    "HardSwish": F.hardswish,
    "HardSigmoid": F.hardsigmoid,
    "GELU": F.gelu,
    "GELUTanh": lambda x: F.gelu(x, approximate="tanh"),
    "Swish": F.silu,
    "Sigmoid": torch.sigmoid,
    "Clip": F.relu6,
}


@pytest.fixture(params=["DEFAULT", "CAFFE"], autouse=True)
def engine(request, monkeypatch):
    monkeypatch.setenv("CAFFE_ENGINE", request.param)


def compare(tmp_path, shape, kind, settings, function, spread):
    layer = f'layer {{ name: "f" type: "{kind}" bottom: "x" top: "f" {settings} }}'
    net, rng = make_net(tmp_path, inputs(shape) + layer), np.random.default_rng(0)
    net.share_memory()
    blobs = [net.blobs["x"], *net.params.get("f", [])]
    for blob in blobs:
        blob.data[...] = spread * rng.normal(size=blob.shape)
    tensors = [
        torch.tensor(blob.data, dtype=torch.float64, requires_grad=True)
        for blob in blobs
    ]
    expected, dy = function(*tensors), rng.normal(size=shape)
    expected.backward(torch.tensor(dy))
    close(net.forward()["f"], expected.detach().numpy())
    net.blobs["f"].diff[...] = dy
    net.backward()
    for blob, tensor in zip(blobs, tensors, strict=True):
        close(blob.diff, tensor.grad.numpy())


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_activation(tmp_path, device, kind):
    settings = "clip_param { min: 0 max: 6 }" * (kind == "Clip")
    for spread in 3, 100:
        compare(tmp_path, (3, 5, 17, 19), kind, settings, FUNCTIONS[kind], spread)


@pytest.mark.parametrize("shape", [(5, 70), (2, 21, 9, 11)])
def test_layer_norm(tmp_path, device, shape):
    def function(x, scale, bias):
        return F.layer_norm(x.movedim(1, -1), scale.shape, scale, bias, 0.01).movedim(
            -1, 1
        )

    compare(tmp_path, shape, "LayerNorm", "layer_norm_param { eps: 0.01 }", function, 1)


def test_a_gradient_passes_reshape_and_flatten(tmp_path):
    net = make_net(
        tmp_path,
        inputs((2, 6))
        + """
      layer { name: "a" type: "Reshape" bottom: "x" top: "a"
              reshape_param { shape { dim: [2, 2, 3] } } }
      layer { name: "b" type: "Flatten" bottom: "a" top: "b" }""",
    )
    net.forward()
    dy = np.arange(12).reshape(2, 6)
    net.blobs["b"].diff[...] = dy
    np.testing.assert_array_equal(net.backward()["x"], dy)
