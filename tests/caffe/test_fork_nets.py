"""Whole nets of other forks: training, resuming, their models, and refusals."""

import fork_reference as ref
import numpy as np
import pytest
from heads import layer
from rig import (
    close,
    data_layer,
    feed,
    inputs,
    linear,
    make_net,
    make_solver,
    parameters,
    random_batch,
    run_caffe,
    write_lmdb,
    write_solver,
)
from test_weights import field

import caffe
from caffe.proto import caffe_pb2

ROWS = 'num_output: 5 weight_filler { type: "xavier" }'
TIED = 'param { name: "center" }'
FEATURE = linear("feature", "x", 3)
SOFTMAX = layer("SoftmaxWithLoss", "scores y", "loss")
PLAIN = layer(
    "InnerProduct",
    "feature",
    "scores",
    f"{TIED} inner_product_param {{ {ROWS} bias_term: false }}",
)
SPHERE = layer(
    "MarginInnerProduct",
    "feature y",
    "scores lambda",
    f"""{TIED} margin_inner_product_param {{ {ROWS} type: QUADRUPLE base: 20
      gamma: 1 lambda_min: 4.5 iter_size: 1 }}""",
)
CENTERS = layer(
    "SharedCenterLoss",
    "feature y",
    "centers count",
    f"""{TIED} param {{ decay_mult: 0 }} loss_weight: [0.25, 0]
      shared_center_loss_param {{ num_output: 5 gamma_shared: False
        gamma_filler {{ value: 1 }} }}""",
)
ADDITIVE = (
    layer("Normalize", "feature", "unit", "softmax_param { normalize_type: 'L2' }")
    + layer(
        "InnerProduct",
        "unit",
        "cosine",
        f"inner_product_param {{ {ROWS} bias_term: false normalize: true }}",
    )
    + layer(
        "LabelSpecificAdd",
        "cosine y",
        "scores bias",
        """label_specific_add_param { bias_base: -0.05 bias_gamma: 0.1 bias_power: -1
          bias_min: -0.3 bias_max: -0.15 iteration: 1 }""",
    )
    + layer(
        "Scale",
        "scores",
        "scores",
        "scale_param { num_axes: 0 filler { value: 10 } max_value: 4 }",
    ).replace('name: "scores"', 'name: "scale"')
)
HEADS = {
    "shared centers": FEATURE + PLAIN + SOFTMAX + CENTERS,
    "sphere": FEATURE + SPHERE + SOFTMAX + CENTERS,
    "additive": FEATURE + ADDITIVE + SOFTMAX,
}
EACH_HEAD = pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)


def step(solver, count, dim=3):
    for _ in range(count):
        feed(solver.net, *random_batch(solver.iter, dim=dim))
        solver.step(1)


@pytest.mark.parametrize("name", ["shared centers", "sphere"])
def test_tied_weights_train_as_in_the_fork(tmp_path, device, name):
    solver = make_solver(tmp_path, inputs() + HEADS[name])
    params = solver.net.params
    blobs = [*params["feature"], params["scores"][0], params["centers"][1]]
    values = [blob.data.astype("d") for blob in blobs]
    a, bias, w, gamma = values
    speeds = [np.zeros_like(value) for value in values]
    for t in range(1, 6):
        x, y = random_batch(t - 1)
        feature, lam = x @ a.T + bias, max(4.5, 20 / (1 + t))
        if name == "sphere":
            w /= ref.length(w)
            scores, *slopes = ref.sphere_scores(feature, y, w, 4, lam)
        else:
            scores = feature @ w.T  # One update past its normalization.
        w /= ref.length(w) + 1e-5
        g = (np.exp(scores) / np.exp(scores).sum(1, keepdims=True) - np.eye(5)[y]) / 8
        df, dw = g @ w, g.T @ feature
        if name == "sphere":
            df, dw = ref.sphere_gradients(feature, y, w, g, *slopes, lam)
        *_, pull, dgamma = ref.shared_center_loss(feature, y, w, gamma)
        df += 0.25 * pull
        diffs = [df.T @ x + 0.01 * a, df.sum(0) + 0.01 * bias, dw + 0.01 * w, dgamma]
        step(solver, 1)
        for blob, value, speed, diff in zip(blobs, values, speeds, diffs, strict=True):
            speed[...] = 0.9 * speed + 0.05 * diff
            value -= speed
            close(blob.data, value, f"step {t}")


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize(
    ("name", "top", "schedule"),
    [
        ("sphere", "lambda", [10, 20 / 3, 5, 4.5, 4.5]),
        ("additive", "bias", [-0.15, 1 / 1.2 - 1.05, 1 / 1.3 - 1.05, -0.3, -0.3]),
    ],
)
def test_annealing_follows_the_iteration(tmp_path, name, top, schedule, passes):
    solver = make_solver(tmp_path, inputs() + HEADS[name], f"iter_size: {passes}")
    for expected in schedule:
        step(solver, 1)
        close(solver.net.blobs[top].data, [expected])


@EACH_HEAD
@pytest.mark.parametrize(("kind", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_resuming_changes_nothing(tmp_path, head, kind, suffix):
    settings = f"snapshot: 2 snapshot_format: {kind}"
    whole = make_solver(tmp_path / "whole", inputs() + head, settings)
    step(whole, 5)
    resumed = make_solver(tmp_path / "resumed", inputs() + head)
    resumed.restore(tmp_path / f"whole/run_iter_2.solverstate{suffix}")
    step(resumed, 3)
    assert np.array_equal(parameters(resumed.net), parameters(whole.net))


@EACH_HEAD
def test_planned_net_trains_as_caffes_own_layers_do(tmp_path, monkeypatch, head):
    body = (
        layer("Reshape", "x", "map", "reshape_param { shape { dim: [0, 6, 3, 2] } }")
        + layer("Flip", "map", "map")
        + layer(
            "ConvolutionDepthwise",
            "map",
            "deep",
            "convolution_param { kernel_size: 2 weight_filler { type: 'xavier' } }",
        )
        + layer("ShuffleChannel", "deep", "mixed", "shuffle_channel_param { group: 2 }")
    )
    text = inputs((8, 36)) + body + head.replace('bottom: "x"', 'bottom: "mixed"')
    planned = make_solver(tmp_path / "planned", text)
    planned.net.share_memory()
    monkeypatch.setenv("CAFFE_ENGINE", "CAFFE")
    plain = make_solver(tmp_path / "plain", text)
    for solver in (planned, plain):
        step(solver, 3, dim=36)
    close(parameters(planned.net), parameters(plain.net))


@EACH_HEAD
def test_testing_changes_nothing(tmp_path, head):
    alone = make_solver(tmp_path / "alone", inputs() + head)
    tested = make_solver(
        tmp_path / "tested", inputs() + head, "test_iter: 2 test_interval: 1"
    )
    feed(tested.test_nets[0], *random_batch(99))
    step(alone, 3)
    step(tested, 3)
    tested.test_nets[0].forward()
    assert np.array_equal(parameters(tested.net), parameters(alone.net))


@EACH_HEAD
def test_failed_step_changes_no_weight(tmp_path, head):
    solver = make_solver(tmp_path, inputs() + head)
    before = parameters(solver.net)
    x, y = random_batch(0)
    feed(solver.net, x * np.nan, y)
    with pytest.raises(caffe.Error, match="diverged"):
        solver.step(1)
    assert np.array_equal(parameters(solver.net), before)


@EACH_HEAD
def test_snapshot_in_mid_step_holds_the_last_step(tmp_path, head):
    solver = make_solver(tmp_path, inputs() + head)
    step(solver, 1)
    before = parameters(solver.net)
    solver.net.before_backward(lambda index: index == 0 and solver.snapshot())
    step(solver, 1)
    solver.net.copy_from(tmp_path / "run_iter_1.caffemodel")
    assert np.array_equal(parameters(solver.net), before)


@EACH_HEAD
def test_caffe_tool_trains_and_tests(tmp_path, head):
    y = np.arange(40) % 5
    source = write_lmdb(tmp_path / "db", 3 * np.eye(5)[y], y)
    head += layer("Accuracy", "scores y", "accuracy")
    solver = write_solver(
        tmp_path, data_layer(source, 20) + head, "max_iter: 400 solver_mode: CPU"
    )
    trained = run_caffe("train", "-solver", solver)
    assert trained.returncode == 0, trained.stderr
    tested = run_caffe(
        "test",
        *("-model", tmp_path / "net.prototxt", "-iterations", 1),
        *("-weights", tmp_path / "run_iter_400.caffemodel"),
    )
    assert "] accuracy = 1\n" in tested.stderr, tested.stderr


@EACH_HEAD
def test_model_of_a_fork_loads(tmp_path, head):
    """It has the fork's type names, and settings under numbers that Caffe uses."""
    net = make_net(tmp_path, inputs() + head)
    rng, model, expected = np.random.default_rng(0), b"", []
    shapes = {"feature": [(3, 3), (3,)], "centers": [(5, 3), (5,)], "scale": [()]}
    table = rng.normal(size=(5, 3))
    for name in net.params:
        arrays = [
            table if shape == (5, 3) else rng.normal(size=shape)
            for shape in shapes.get(name, [(5, 3)])
        ]
        expected += [array.ravel() for array in arrays]
        blobs = [{"shape": {"dim": a.shape}, "data": a.ravel()} for a in arrays]
        stored = caffe_pb2.LayerParameter(name=name, type="Fork", blobs=blobs)
        settings = b"\x08\x05" + field(3, field(1, b"xavier")) + b"\x38\x01"
        numbers = (117, 142, 147, 148, 2040, 2041)
        extra = b"".join(field(number, settings) for number in numbers)
        model += field(100, stored.SerializeToString() + extra)
    (tmp_path / "model").write_bytes(model)
    net.copy_from(tmp_path / "model")
    close(parameters(net), np.concatenate(expected))


def test_read_net_gives_a_net_that_runs_alike(tmp_path):
    text = 'input: "x" input_dim: [2, 4, 3, 3]\n' + "".join(
        [
            layer("Flip", "x", "a"),
            layer(
                "ConvolutionDepthwise",
                "a",
                "b",
                "convolution_param { kernel_size: 2 weight_filler { value: 1 } }",
            ),
            layer("NormL2", "b", "c"),
            layer("Dropout", "c", "d", "include { phase: TRAIN }"),
        ]
    )
    net = make_net(tmp_path, text, caffe.TEST)
    read = caffe_pb2.NetParameter.FromString(
        caffe._caffe.read_net(tmp_path / "net.prototxt")
    )
    types = [each.type for each in read.layer]
    assert types == ["Input", "Flip", "Convolution", "Normalize"]
    x = np.random.default_rng(0).normal(size=(2, 4, 3, 3))
    again = make_net(tmp_path, str(read), caffe.TEST)
    assert np.array_equal(again.forward(x=x)["c"], net.forward(x=x)["c"])


STRANGERS = layer("PriorBox", "x", "a") * 2 + layer(
    "DetectionOutput", "a", "b", "include { phase: TEST }"
)


def refusal(make, *arguments):
    with pytest.raises(caffe.Error, match="belongs to a fork of Caffe") as caught:
        make(*arguments)
    return str(caught.value)


def test_all_unknown_types_are_listed_once(tmp_path):
    message = refusal(make_net, tmp_path, inputs() + STRANGERS)
    assert [message.count(name) for name in ("PriorBox", "DetectionOutput")] == [1, 1]


@pytest.mark.parametrize("inside_solver", [False, True])
def test_unknown_fields_are_listed_with_them(tmp_path, inside_solver):
    text = (
        layer("Normalize", "x", "n", "norm_param { scale_filler { value: 20 } }")
        + layer("Data", "", "d", "transform_param { resize: [1, 2] }") * 2
        + STRANGERS
        + layer("Pooling", "x", "p", "pooling_param { pool: MEDIAN }")
    )
    if inside_solver:
        (tmp_path / "solver").write_text(f"net_param {{ {text} }}")
        message = refusal(caffe.get_solver, tmp_path / "solver")
    else:
        message = refusal(make_net, tmp_path, text)
    lines = message.splitlines()
    names = ["norm_param", "resize", "MEDIAN", "PriorBox", "DetectionOutput"]
    assert all(name in line for name, line in zip(names, lines[:-1], strict=True))
    assert "SSD" in lines[0] and ":2:" in lines[1]


def test_unknown_type_that_the_phase_leaves_out_is_no_obstacle(tmp_path):
    text = inputs() + layer("DetectionOutput", "x", "b", "include { phase: TEST }")
    assert list(make_net(tmp_path, text).blobs) == ["x", "y"]


@pytest.mark.parametrize(
    ("kind", "bottoms", "settings", "message"),
    [
        ("SoftmaxWithLoss", "x y", "softmax_param { normalize_type: 'L1' }", "fork"),
        (
            "InnerProduct",
            "x",
            "inner_product_param { num_output: 2 normalize: true transpose: true }",
            "Remove transpose",
        ),
        ("ShuffleChannel", "x", "shuffle_channel_param { group: 2 }", "divides"),
        ("ShuffleChannel", "x", "shuffle_channel_param { group: 0 }", "divides"),
        ("Flip", "x", "", "four axes"),
        ("MarginInnerProduct", "x y", "", "num_output is 0"),
        ("MarginInnerProduct", "x x", "", "one label for each"),
        ("MarginInnerProduct", "x y", "margin_inner_product_param { axis: 2 }", "axis"),
        (
            "MarginInnerProduct",
            "x y",
            "margin_inner_product_param { lambda_min: -1 }",
            "lambda_min is -1",
        ),
        ("SharedCenterLoss", "x y", "", "num_output is 0"),
        (
            "SharedCenterLoss",
            "x y",
            "shared_center_loss_param { num_output: 2 type: COSINE margin: 5 }",
            "margin is 5",
        ),
    ],
)
def test_bad_settings(tmp_path, kind, bottoms, settings, message):
    with pytest.raises(caffe.Error, match=f"'out'.*{message}"):
        make_net(tmp_path, inputs() + layer(kind, bottoms, "out", settings))


@pytest.mark.parametrize("text", [SPHERE, CENTERS], ids=["sphere", "centers"])
def test_only_the_batch_may_change(tmp_path, text):
    net = make_net(tmp_path, inputs() + text.replace("feature", "x"))
    with pytest.raises(caffe.Error, match="Run forward first"):
        net.backward()
    feed(net, *random_batch(0, rows=30))
    net.forward()
    net.backward()
    feed(net, *random_batch(0, dim=4))
    with pytest.raises(caffe.Error, match=r"Only the batch|incompatible"):
        net.forward()
