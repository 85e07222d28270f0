"""`caffe.check_gradients` passes right gradients, names wrong ones, moves nothing."""

import numpy as np
import pytest
from rig import (
    center_loss,
    centers,
    feed,
    inputs,
    joint_head,
    make_net,
    make_solver,
    parameters,
    random_batch,
)

import caffe

BODY = """
layer { name: "conv" type: "Convolution" bottom: "x" top: "map" convolution_param {
  num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "norm" type: "BatchNorm" bottom: "map" top: "map" }
layer { name: "relu" type: "ReLU" bottom: "map" top: "map" }
layer { name: "pool" type: "Pooling" bottom: "map" top: "pool"
  pooling_param { pool: MAX kernel_size: 2 stride: 2 } }
layer { name: "drop" type: "Dropout" bottom: "pool" top: "pool" }
"""
HEAD = joint_head('center_filler { type: "gaussian" }').replace('"x"', '"pool"')


class Cube(caffe.Layer):
    """y = a x^3, with a mistake in the gradient that `param_str` names."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 0.7

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data * bottom[0].data ** 3

    def backward(self, top, propagate_down, bottom):
        x, (a,), mistake = bottom[0].data, self.blobs, self.param_str
        if mistake != "forgotten":
            bottom[0].diff[...] = top[0].diff * 3 * a.data * x**2
        bottom[0].diff[...] *= {"scaled": 1.03, "nan": np.nan}.get(mistake, 1)
        a.diff[...] += (top[0].diff * x**3).sum() * (-1 if mistake == "sign" else 1)


def whole_solver(folder):
    solver = make_solver(folder, inputs((8, 2, 8, 8)) + BODY + HEAD)
    x, y = random_batch(0, dim=128)
    feed(solver.net, x.reshape(8, 2, 8, 8), y)
    solver.step(1)
    return solver


def test_a_training_net_passes_and_its_solver_goes_on_as_if_unchecked(tmp_path):
    checked, plain = whole_solver(tmp_path / "a"), whole_solver(tmp_path / "b")
    errors = caffe.check_gradients(checked.net)
    assert np.isnan(errors.pop(("drop", "pool")))
    layers = {"conv", "norm", "relu", "pool", "feature", "score", "softmax", "center"}
    assert {name for name, _ in errors} == layers
    learned = {name for name, blob in errors if blob.startswith("blobs")}
    assert learned == {"conv", "feature", "score"} and max(errors.values()) < 0.01
    for solver in checked, plain:
        solver.step(2)
    np.testing.assert_equal(parameters(checked.net), parameters(plain.net))


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ("", (8, 3)),
        ("", (256, 512)),
        ("margin: 2", (8, 3)),
        ('distance_type: "L1"', (32, 16)),
    ],
)
def test_center_loss_passes_with_its_centers_held_still(tmp_path, settings, shape):
    layer = center_loss(
        f'num_output: 5 center_filler {{ type: "gaussian" }} {settings}'
    )
    net = make_net(tmp_path, inputs(shape) + layer)
    feed(net, *random_batch(0, *shape))
    before = centers(net).copy()
    assert caffe.check_gradients(net).keys() == {("center", "x")}
    np.testing.assert_equal(centers(net), before)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("none", None),
        ("scaled", r"cube to x by 2\.\d%\.$"),
        ("forgotten", r"cube to x by \d+"),
        ("nan", "cube to x by inf"),
        ("sign", r"differences: cube to blobs\[0\] by"),
    ],
)
def test_a_python_layers_mistake_is_named(tmp_path, mistake, message):
    layer = f"""layer {{ name: "cube" type: "Python" bottom: "x" top: "cube"
      python_param {{ module: "{__name__}" layer: "Cube" param_str: "{mistake}" }} }}"""
    net = make_net(tmp_path, inputs() + layer + center_loss(bottom="cube"))
    feed(net, *random_batch(0))
    if message is None:
        assert {("cube", "x"), ("cube", "blobs[0]")} < caffe.check_gradients(net).keys()
    else:
        with pytest.raises(caffe.Error, match=message):
            caffe.check_gradients(net)


def test_a_net_with_no_gradient_does_not_pass(tmp_path):
    net = make_net(tmp_path, inputs((8, 2, 8, 8)).replace("true", "false") + BODY)
    with pytest.raises(caffe.Error, match="force_backward"):
        caffe.check_gradients(net)
