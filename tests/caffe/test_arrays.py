"""pycaffe's helpers give the right array for each shape, or refuse it."""

import copy
import pickle

import numpy as np
import pytest
from rig import center_loss, close, inputs, linear, make_net, make_solver

import caffe

IMAGES = """layer { name: "in" type: "Input" top: "x"
  input_param { shape { dim: [3, 3, 4, 4] } } }""" + linear("a", "x", 2)


def values(*shape):
    return np.random.default_rng(0).random(shape, "f")


@pytest.mark.parametrize("method", ["forward", "forward_all", "forward_backward_all"])
@pytest.mark.parametrize("shape", [(3, 4, 4), (3, 1, 4, 4), (3, 3, 1, 1), (3, 3, 5, 5)])
def test_no_shape_is_broadcast(tmp_path, method, shape):
    with pytest.raises(caffe.Error, match=r"'x' needs shape \(3, 3, 4, 4\)"):
        getattr(make_net(tmp_path, IMAGES), method)(x=values(*shape))


def test_axes_of_size_one_do_not_matter(tmp_path):
    net = make_net(tmp_path, inputs((4, 4), (4, 1, 1, 1)))
    assert list(net.forward(x=values(4, 4), y=[3, 2, 1, 0])["y"].flat) == [3, 2, 1, 0]


@pytest.mark.parametrize("rows", [0, 1, 3, 7])
def test_every_row_has_its_result(tmp_path, rows):
    net = make_net(tmp_path, "force_backward: true " + IMAGES)
    x, top, weights = values(rows, 3, 4, 4), values(rows, 2), net.params["a"][0].data
    data, diffs = net.forward_backward_all(x=x, a=top)
    close(data["a"], x.reshape(rows, 48) @ weights.T)
    close(diffs["x"], (top @ weights).reshape(x.shape))


def test_outputs_that_have_no_row_for_each_input(tmp_path):
    layers = """layer { name: "flat" type: "Reshape" bottom: "x" top: "flat"
      reshape_param { shape { dim: -1 } } }"""
    net = make_net(tmp_path, inputs((4, 3)) + layers)
    close(net.forward_all(x=values(6, 3), y=values(6))["flat"], values(18))
    assert net.blobs["x"].shape == (4, 3)
    with pytest.raises(caffe.Error, match="one number of rows"):
        net.forward_all(x=values(6, 3), y=values(5))


def test_backward_after_a_reshape_needs_a_forward(tmp_path):
    net = make_net(tmp_path, "force_backward: true " + IMAGES)
    net.forward()
    net.blobs["x"].reshape(300, 3, 4, 4)
    with pytest.raises(caffe.Error, match="Run forward first"):
        net.backward()


def transformer(channels):
    made = caffe.io.Transformer({"x": [1, channels, 4, 4]})
    made.set_transpose("x", (2, 0, 1))
    made.set_raw_scale("x", 255)
    made.set_mean("x", np.full((channels, 9, 9), 5.0))
    return made


@pytest.mark.parametrize("shape", [(4, 4, 3), (4, 4, 1), (4, 4)])
def test_preprocess_and_back(shape):
    image, channels = values(*shape), np.prod(shape) // 16
    prepared = transformer(channels).preprocess("x", image)
    assert np.array_equal(image, values(*shape))
    close(prepared, 255 * image.reshape(4, 4, -1).transpose(2, 0, 1) - 5)
    close(transformer(channels).deprocess("x", prepared[None]), image.squeeze())


def test_images_in_another_layout_are_refused():
    for call in (
        lambda: transformer(3).preprocess("x", values(3, 4, 5)),
        lambda: transformer(3).preprocess("x", values(2, 4, 4, 3)),
        lambda: transformer(3).deprocess("x", values(3, 3, 4, 4)),
        lambda: caffe.io.oversample([values(5, 5, 3), values(6, 6, 3)], (4, 4)),
        lambda: caffe.io.oversample([values(3, 3, 3)], (4, 4)),
        lambda: caffe.io.oversample(values(5, 5, 3), (4, 4)),
    ):
        with pytest.raises(caffe.Error, match=r"shape|size"):
            call()


def test_resize_an_image_with_no_channel_axis():
    close(caffe.io.resize_image(values(9, 3), (3, 3)), values(9, 3)[1::3])


def test_nothing_can_be_pickled_or_copied(tmp_path):
    solver = make_solver(tmp_path, inputs() + center_loss())
    net = solver.net
    things = solver, solver.param, net, net.layers[1], net.params["center"]
    for thing in (*things, net.blobs["x"], caffe.Timer()):
        for attempt in (copy.copy, copy.deepcopy, pickle.dumps, protocol_0):
            with pytest.raises(TypeError, match="cannot be pickled or copied"):
                attempt(thing)


def protocol_0(thing):
    return pickle.dumps(thing, 0)
