"""What the engine promises a script, and the cases that are easy to get wrong."""

import re

import numpy as np
import pytest
from pair import Differs, pair_of
from random_nets import FILLER, Net, RandomGraph
from rig import inputs, make_net, run_caffe

import caffe

BFLOAT = "precision: BFLOAT16 "
needs_bfloat = pytest.mark.skipif(
    not caffe._caffe.has_bfloat16(), reason="needs bfloat16 instructions"
)


@pytest.fixture
def net(tmp_path):
    def make(phase):
        (tmp_path / "net.prototxt").write_text(
            """force_backward: true
            layer { name: "x" type: "Input" top: "x"
                    input_param { shape { dim: [2, 3, 4, 4] } } }
            layer { name: "a" type: "BatchNorm" bottom: "x" top: "a" }
            layer { name: "b" type: "Pooling" bottom: "a" top: "b"
                    pooling_param { kernel_size: 2 } }"""
        )
        return caffe.Net(tmp_path / "net.prototxt", phase)

    return make


def test_what_shared_memory_cannot_do_is_refused(net):
    training, testing = net(caffe.TRAIN), net(caffe.TEST)
    with pytest.raises(caffe.Error, match="no blob 'c' to keep"):
        training.share_memory(["c"])
    for shared in training, testing:
        shared.share_memory()
        shared.forward()
        with pytest.raises(caffe.Error, match="has not kept blob 'a'"):
            shared.forward(start="b")
        shared.forward()
    training.backward()
    with pytest.raises(caffe.Error, match="a forward pass before each"):
        training.backward()
    with pytest.raises(caffe.Error, match="TEST phase has no backward"):
        testing.backward()


def test_a_backward_pass_needs_the_forward_shapes(net):
    training = net(caffe.TRAIN)
    training.backward()  # As in Caffe, it may come first.
    training.forward()
    training.blobs["a"].reshape(1, 3, 4, 4)
    with pytest.raises(caffe.Error, match="'a' has changed its shape"):
        training.backward()


def test_a_hidden_blob_cannot_be_read(net):
    shared = net(caffe.TRAIN)
    shared.share_memory()
    shared.forward()
    shared.backward()
    for read in (
        lambda blob: blob.data,
        lambda blob: blob.diff,
        lambda blob: blob.read(),
    ):
        with pytest.raises(caffe.Error, match="keep="):
            read(shared.blobs["a"])
    shared.share_memory(["a"])
    shared.forward()
    assert shared.blobs["a"].data.shape == (2, 3, 4, 4)


def convolution(outputs, settings):
    return f"""convolution_param {{ num_output: {outputs} {settings}
        weight_filler {FILLER % 0.2} }}"""


@pytest.mark.parametrize("settings", ["", pytest.param(BFLOAT, marks=needs_bfloat)])
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel"),
    [
        ((1, 2, 8, 9), 7, "kernel_size: [2, 3] stride: 3 pad: [3, 1] dilation: 2"),
        ((1, 20, 8, 1), 7, "kernel_size: 3 stride: 2 pad: 1"),
        ((1, 5, 10, 3), 3, "kernel_size: 1"),
        ((2, 96, 65, 65), 96, "group: 96 kernel_size: 3 pad: 2 dilation: 2"),
        ((2, 128, 65, 65), 128, "group: 32 kernel_size: 3 pad: 2 dilation: 2"),
        ((2, 21, 90, 90), 21, "kernel_size: 3 pad: 2 dilation: 2"),
    ],
)
def test_shapes_that_onednn_gets_wrong(tmp_path, shape, outputs, kernel, settings):
    graph = Net(shape)
    graph.add(
        "Eltwise",
        [graph.add("Convolution", ["x"], convolution(outputs, kernel)) for _ in "ab"],
    )
    for phase in caffe.TRAIN, caffe.TEST:
        with pair_of(graph, 0, tmp_path, phase, settings) as pair:
            pair.ours.share_memory()
            pair.forward()
            if phase == caffe.TRAIN:
                pair.backward()
            pair.check(["x", *graph.outputs])


def test_bfloat16_is_really_used(tmp_path, device):
    if not caffe._caffe.has_bfloat16():
        pytest.skip("needs bfloat16 instructions")
    with pair_of(
        RandomGraph(0, smooth=True), 0, tmp_path, settings=BFLOAT, device=device
    ) as pair:
        pair.forward()
        pair.check(fields=["data"])
        pair.bfloat = False
        with pytest.raises(Differs):
            pair.check(fields=["data"])


@needs_bfloat
def test_labels_are_never_rounded(tmp_path):
    graph = Net((2, 4, 16, 16))
    image = graph.add("Slice", ["x"], "slice_param { slice_point: 3 }", tops=2)
    labels = graph.add("Pooling", ["Slice0_1"], "pooling_param { kernel_size: 1 }")
    labels = graph.add("ReLU", [graph.add("Scale", [labels])])
    features = graph.add("Convolution", [image], convolution(4, "kernel_size: 1"))
    both = graph.add("Concat", [features, labels])
    net = make_net(tmp_path, BFLOAT + graph.text)
    net.share_memory()
    x = np.zeros(graph.shape)
    x[:, 3] = np.arange(512).reshape(2, 16, 16)
    np.testing.assert_array_equal(net.forward(x=x)[both][:, 4], x[:, 3])


def test_a_stopped_branch_does_not_learn(tmp_path):
    graph = Net((4, 8, 5, 5))
    trunk, branch = (
        graph.add("Convolution", ["x"], convolution(8, "kernel_size: 1")) for _ in "ab"
    )
    graph.add("Scale", [graph.add("BatchNorm", [branch], in_place=True)], in_place=True)
    top = graph.add("Eltwise", [trunk, branch], "propagate_down: [true, false]")
    graph.add("Reduction", [top], "reduction_param { operation: SUMSQ } loss_weight: 1")
    net = make_net(tmp_path, graph.text)
    net.share_memory()
    net.forward(x=np.random.default_rng(0).normal(size=graph.shape))
    net.backward()
    assert net.params["Convolution0"][0].diff.any()
    assert not net.params["Scale3"][0].diff.any()


BLOCK = (
    inputs((2, 16, 8, 8))
    + """
  layer { name: "conv" type: "Convolution" bottom: "x" top: "a"
          convolution_param { num_output: 16 kernel_size: 1 bias_term: false } }
  layer { name: "norm" type: "BatchNorm" bottom: "a" top: "a" }
  layer { name: "scale" type: "Scale" bottom: "a" top: "a" }
  layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }
  layer { name: "pool" type: "Pooling" bottom: "a" top: "b"
          pooling_param { pool: AVE global_pooling: true } }"""
)


def test_the_plan_lists_fusions_conversions_and_bytes(tmp_path):
    (tmp_path / "net").write_text(BLOCK)
    size = 2 * 16 * 64 * 4

    def plan(phase):
        return run_caffe(
            "plan", "-model", tmp_path / "net", "-phase", phase, check=True
        ).stdout

    testing, training = plan("TEST"), plan("TRAIN")
    assert "Convolution+BatchNorm+Scale+ReLU" in testing
    assert "Backward" not in testing
    assert f"at most {2 * size} bytes" in testing  # The convolution's input and output.
    assert "BatchNorm+Scale+ReLU backward" in training
    assert len(re.findall(" convert ", training)) == 2  # x, and its gradient.
    assert f"[2x16x64 NHWC, {size} bytes]" in training
