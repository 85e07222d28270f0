"""A chain written in place computes what it does with a blob for each layer."""

import random

import numpy as np
import pytest

import caffe

LAYERS = [
    'type: "BatchNorm"',
    'type: "Scale" scale_param { bias_term: true filler { type: "gaussian" } }',
    'type: "ReLU"',
    'type: "ReLU" relu_param { negative_slope: -0.5 }',
    'type: "PReLU"',
    'type: "Sigmoid"',
    'type: "TanH"',
    'type: "ELU"',
    'type: "BNLL"',
    'type: "Softmax"',
    'type: "LRN" lrn_param { alpha: 1 }',
    'type: "Power" power_param { power: 2 scale: 0.5 }',
    'type: "Power" power_param { scale: -1 }',
    'type: "Eltwise" bottom: "other"',
    'type: "Eltwise" bottom: "other" eltwise_param { operation: PROD }',
    'type: "Pooling" pooling_param { pool: AVE kernel_size: 3 pad: 1 }',
    """type: "Convolution" convolution_param {
        num_output: 4 kernel_size: 3 pad: 1 weight_filler { type: "xavier" } }""",
]
SHAPE = (6, 4, 3, 3)
INPUTS = """layer { name: "in" type: "Input" top: "x" top: "other"
    input_param { shape { dim: [6, 4, 3, 3] } } }"""


def run(folder, chain, in_place, settings=""):
    text = f"force_backward: true {settings} {INPUTS}"
    bottom = "x"
    for i, layer in enumerate(chain):
        top = "y" if in_place else f"y{i}"
        text += f'layer {{ name: "{i}" bottom: "{bottom}" top: "{top}" {layer} }}'
        bottom = top
    (folder / "net.prototxt").write_text(text)
    caffe.set_random_seed(1)
    net = caffe.Net(folder / "net.prototxt", caffe.TRAIN)
    x, other, gradient = np.random.default_rng(0).normal(size=(3, *SHAPE))
    y = net.forward(x=x, other=other)[bottom].copy()
    net.blobs[bottom].diff[...] = gradient
    net.backward()
    weights = [blob.diff for blobs in net.params.values() for blob in blobs]
    return np.concatenate([a.ravel() for a in [y, net.blobs["x"].diff, *weights]])


@pytest.mark.parametrize(
    ("engine", "settings"),
    [("DEFAULT", ""), ("DEFAULT", "debug_info: true"), ("CAFFE", "")],
)
def test_in_place_chains_are_right(engine, settings, tmp_path, monkeypatch):
    draw = random.Random(0)
    chains = [[*LAYERS[:1], *LAYERS[:3], LAYERS[5]]]
    chains += [draw.choices(LAYERS, k=5) for _ in range(60)]
    for chain in chains:
        monkeypatch.setenv("CAFFE_ENGINE", "CAFFE")
        expected = run(tmp_path, chain, in_place=False)
        monkeypatch.setenv("CAFFE_ENGINE", engine)
        found = run(tmp_path, chain, True, settings)
        limit = 2e-4 * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, atol=limit, err_msg=str(chain))


def test_the_usual_chains_keep_their_blobs(tmp_path):
    text = INPUTS
    for i, layer in enumerate([LAYERS[-1], *LAYERS[:3], 'type: "Dropout"']):
        text += (
            f'layer {{ name: "{i}" bottom: "{"y" if i else "x"}" top: "y" {layer} }}'
        )
    (tmp_path / "net.prototxt").write_text(text)
    net = caffe.Net(tmp_path / "net.prototxt", caffe.TRAIN)
    assert list(net.blobs) == ["x", "other", "y"]


def test_an_input_that_is_still_needed_is_not_overwritten(tmp_path):
    (tmp_path / "net.prototxt").write_text(
        f'{INPUTS} layer {{ name: "sum" bottom: "x" top: "x" {LAYERS[13]} }}'
    )
    with pytest.raises(caffe.Error, match="'sum' cannot overwrite the input 'x'"):
        caffe.Net(tmp_path / "net.prototxt", caffe.TRAIN)
