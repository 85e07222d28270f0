"""The layer against the NumPy reference, wherever Caffe can put it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Reference
from rig import (
    SOLVERS,
    center_loss,
    centers,
    close,
    feed,
    inputs,
    joint_head,
    linear,
    make_net,
    make_solver,
    random_batch,
)

import caffe

pytestmark = pytest.mark.usefixtures("device")
DISTANCES = {"L2": "", "L1": 'distance_type: "L1"', "COSINE": "type: COSINE"}


def weights_input(shape):
    return f"""layer {{ name: "w" type: "Input" top: "w"
      input_param {{ shape {{ dim: {list(shape)} }} }} }}\n"""


def layer_for(classes, rule, extra=""):
    ignore = rule["ignore_label"]
    return center_loss(
        f"num_output: {classes} {DISTANCES[rule.get('distance', 'L2')]} "
        + " ".join(f"{k}: {rule[k]}" for k in ("alpha", "margin", "axis", "init")),
        f"""{extra} top: "pull" loss_weight: {rule["loss_weight"]} loss_param {{
          normalization: {rule["normalization"]}
          {"" if ignore is None else f"ignore_label: {ignore}"} }}""",
    )


def check_trajectory(folder, shape, label_shape, classes, rule, iter_size, seed):
    rng, rule = np.random.default_rng(seed), dict(rule)
    weighted = rule.pop("weighted", False)
    net_text = inputs(shape, label_shape) + weights_input(label_shape) * weighted
    net_text += layer_for(classes, rule, 'bottom: "w"' * weighted)
    solver = make_solver(folder, net_text, f"iter_size: {iter_size}")
    net = solver.net
    start = rng.normal(size=centers(net).shape)
    centers(net)[...] = start * (rng.random((classes, 1)) < 0.6)
    reference = Reference(centers(net), **rule)
    expected = []

    def next_batch(layer):
        if layer == 0:
            x = rng.normal(size=shape).astype("f")
            y = rng.integers(classes, size=label_shape)
            if rule["ignore_label"] is not None:
                y[rng.random(label_shape) < 0.3] = rule["ignore_label"]
            feed(net, x, y)
            w = None
            if weighted:  # A third of them are 0.
                w = net.blobs["w"].data
                w[...] = rng.uniform(-1, 2, label_shape).clip(0)
            expected.append(reference.batch(x, y, w))

    net.before_forward(next_batch)
    for _ in range(3):
        solver.step(1)
        reference.commit()
        close(net.blobs["center"].data, expected[-1].loss)
        close(net.blobs["pull"].data, expected[-1].pull)
        np.testing.assert_allclose(
            net.blobs["x"].diff,
            expected[-1].gradient,
            atol=1e-4 * abs(expected[-1].gradient).max() + 1e-12,
        )
        close(centers(net), reference.centers)
    assert len(expected) == 3 * iter_size


@pytest.mark.parametrize("init", ["FILLER", "FIRST_BATCH"])
@pytest.mark.parametrize("shape", [(40, 19), (2, 5, 3, 4)], ids=str)
@pytest.mark.parametrize(
    ("distance", "margin"),
    [("L1", 0), ("COSINE", 0), ("COSINE", 0.6), ("COSINE", -0.3), ("COSINE", 1)],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_other_distances(tmp_path, distance, margin, shape, init, weighted):
    rule = {"distance": distance, "margin": margin, "init": init, "axis": 1}
    rule |= {"alpha": 0.5, "loss_weight": 0.3, "weighted": weighted}
    rule |= {"ignore_label": -1, "normalization": "VALID"}
    check_trajectory(tmp_path, shape, (shape[0], *shape[2:]), 12, rule, 2, seed=0)


RULES = st.fixed_dictionaries(
    {
        "alpha": st.sampled_from([0.5, 1.0, 0.1, 0.0]),
        "loss_weight": st.sampled_from([0.3, 2.5, 0.0]),
        "margin": st.sampled_from([0.0, 0.5, 3.0]),
        "ignore_label": st.sampled_from([None, -1, 0, 255]),
        "normalization": st.sampled_from(["VALID", "FULL", "BATCH_SIZE", "NONE"]),
        "init": st.sampled_from(["FILLER", "FIRST_BATCH"]),
        "weighted": st.booleans(),
    }
)


@settings(max_examples=300)
@given(
    data=st.data(),
    shape=st.lists(st.sampled_from([3, 1, 2, 5, 7]), min_size=2, max_size=4),
    classes=st.sampled_from([4, 1, 2, 30, 1000]),
    rule=RULES,
    iter_size=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_any_shape_and_setting(tmp_path, data, shape, classes, rule, iter_size, seed):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    label_shape = shape[: axis % len(shape)] or [1]
    if data.draw(st.booleans()):
        label_shape += shape[axis % len(shape) + 1 :]
    rule = rule | {"axis": axis}
    check_trajectory(tmp_path, shape, label_shape, classes, rule, iter_size, seed)


@pytest.mark.parametrize(
    ("iter_size", "weighted"), [(1, False), (2, False), (1, True), (2, True)]
)
@pytest.mark.parametrize(
    ("shape", "label_shape", "classes"),
    [
        ((300, 515), (300,), 200),
        ((1100, 127), (1100,), 3),
        ((5000, 31), (5000,), 9000),
        ((2, 70, 30, 31), (2, 30, 31), 6),
        ((2, 70, 30, 31), (2, 30, 31), 5000),
        ((1100, 4096), (1100,), 700),
    ],
    ids=["by class", "few classes", "long", "pixels", "sparse pixels", "streamed"],
)
def test_batches_large_enough_for_threads(
    tmp_path, shape, label_shape, classes, iter_size, weighted
):
    rule = {"alpha": 0.5, "loss_weight": 0.3, "margin": 2.0, "axis": 1}
    rule |= {"weighted": weighted}
    rule |= {"ignore_label": -1, "normalization": "VALID", "init": "FIRST_BATCH"}
    check_trajectory(tmp_path, shape, label_shape, classes, rule, iter_size, 0)


def weighted_net(folder, shape=(8, 3), settings="num_output: 5", extra=""):
    layer = center_loss(settings, f'bottom: "w" {extra}')
    return make_net(folder, inputs(shape) + weights_input(shape[:1]) + layer)


@pytest.mark.parametrize("margin", [0, 3])
def test_weights_of_one_change_no_bit(tmp_path, margin):
    def train(net, **weights):
        for step in range(3):
            x, y = random_batch(step, 300, 70, 40)
            loss = float(net.forward(x=x, y=y, **weights)["center"])
            net.backward()
        return loss, centers(net).tobytes(), net.blobs["x"].diff.tobytes()

    settings = f"num_output: 40 init: FIRST_BATCH margin: {margin}"
    plain = make_net(tmp_path, inputs((300, 70)) + center_loss(settings))
    weighted = weighted_net(tmp_path, (300, 70), settings)
    assert train(weighted, w=np.ones(300)) == train(plain)


def test_a_weight_of_two_moves_a_center_as_two_rows_do(tmp_path):
    x, y = random_batch(0)
    weighted = weighted_net(tmp_path)
    weighted.forward(x=x, y=y, w=[2, 1, 1, 1, 1, 1, 1, 0])
    plain, rows = make_net(tmp_path, inputs() + center_loss()), [0, *range(7)]
    plain.forward(x=x[rows], y=y[rows])
    for net in weighted, plain:
        net.backward()
    close(weighted.blobs["center"].data, plain.blobs["center"].data)
    close(centers(weighted), centers(plain))


@pytest.mark.parametrize("bad", [-0.5, np.nan, np.inf])
def test_a_bad_weight_is_refused_unless_its_row_is_ignored(tmp_path, bad):
    net = weighted_net(tmp_path, extra="loss_param { ignore_label: -1 }")
    (x, y), w = random_batch(0), np.array([1, 1, bad, 1, 1, 1, 1, 1])
    with pytest.raises(caffe.Error, match=f"Row 2 has the weight {bad}"):
        net.forward(x=x, y=y, w=w)
    with pytest.raises(caffe.Error, match="Run forward first"):
        net.backward()
    y[2] = -1
    expected = Reference(centers(net), ignore_label=-1).batch(x, y)
    close(net.forward(x=x, y=y, w=w)["center"], expected.loss)
    net.blobs["w"].reshape(7)
    with pytest.raises(caffe.Error, match="one weight for each label"):
        net.forward()


@pytest.mark.parametrize("kind", SOLVERS)
def test_no_solver_setting_touches_the_centers(tmp_path, kind):
    layers = inputs() + joint_head('center_filler { type: "gaussian" }')
    solver = make_solver(tmp_path, layers, "clip_gradients: 0.5", kind)
    reference = Reference(centers(solver.net))
    for step in range(100):
        x, y = random_batch(step, rows=1 + step % 9, classes=4)
        feed(solver.net, x, y)
        solver.step(1)
        reference.step(solver.net.blobs["feature"].data, y)
    close(centers(solver.net), reference.centers)
    assert np.array_equal(centers(solver.net)[4], reference.centers[4])
    assert len(solver._history) == (8 if kind in ("Adam", "AdaDelta") else 4)


def test_iter_size_equals_one_large_batch(tmp_path):
    x, y = random_batch(0, rows=12)
    whole = make_solver(tmp_path, inputs() + joint_head())
    feed(whole.net, x, y)
    whole.step(1)
    split = make_solver(tmp_path, inputs() + joint_head(), "iter_size: 3")
    parts = zip(np.split(x, 3), np.split(y, 3), strict=True)
    split.net.before_forward(lambda i: i or feed(split.net, *next(parts)))
    split.step(1)
    for name, blobs in whole.net.params.items():
        close(split.net.params[name][0].data, blobs[0].data, name)


def test_without_a_solver_each_backward_commits(tmp_path):
    net = make_net(tmp_path, inputs() + center_loss())
    reference = Reference(centers(net))
    for step in range(4):
        x, y = random_batch(step)
        net.forward(x=x, y=y)
        net.forward()
        close(centers(net), reference.centers)
        close(net.backward()["x"], reference.step(x, y).gradient)
        close(centers(net), reference.centers)


def test_a_solvers_net_waits_for_the_update(tmp_path):
    solver = make_solver(tmp_path, inputs() + center_loss())
    reference = Reference(centers(solver.net))
    x, y = random_batch(0)
    solver.net.forward(x=x, y=y)
    for _ in range(2):
        close(solver.net.backward()["x"], reference.batch(x, y).gradient)
    assert not centers(solver.net).any()
    solver.apply_update()
    reference.commit()
    close(centers(solver.net), reference.centers)


@given(st.text("ffbbu", max_size=12), st.sampled_from([3, 40]))
def test_passes_and_updates_in_any_order(tmp_path, moves, rows):
    solver = make_solver(
        tmp_path, inputs((rows, 3), (rows,)) + center_loss("num_output: 5")
    )
    net, reference = solver.net, Reference(centers(solver.net))
    rng = np.random.default_rng(0)
    for move in f"f{moves}bu":
        if move == "f":
            x, y = rng.normal(size=(rows, 3)), rng.integers(5, size=rows)
            net.forward(x=x, y=y)
        elif move == "b":
            close(net.backward()["x"], reference.batch(x, y).gradient)
        else:
            solver.apply_update()
            reference.commit()
        close(centers(net), reference.centers)


def test_callbacks_see_the_centers_before_the_step(tmp_path):
    solver = make_solver(tmp_path, inputs() + center_loss())
    feed(solver.net, *random_batch(0))
    moved = []
    solver.add_callback(lambda: None, lambda: moved.append(centers(solver.net).any()))
    solver.step(2)
    assert moved == [False, True]


def test_testing_reads_the_centers_and_never_moves_them(tmp_path):
    solver = make_solver(
        tmp_path, inputs() + center_loss(), "test_iter: 2 test_interval: 1"
    )
    tester = solver.test_nets[0]
    reference = Reference(centers(solver.net))
    feed(solver.net, *random_batch(0))
    feed(tester, *random_batch(1))
    solver.step(3)
    for _ in range(3):
        reference.step(*random_batch(0))
    loss = tester.forward()["center"]
    tester.backward()
    close(centers(solver.net), reference.centers)
    close(loss, reference.batch(*random_batch(1)).loss)


@pytest.mark.parametrize("extra", ["loss_weight: 0", "propagate_down: [false, false]"])
def test_centers_follow_when_no_gradient_flows(tmp_path, extra):
    layers = inputs().replace("force_backward: true", "") + linear("feature", "x", 3)
    solver = make_solver(tmp_path, layers + center_loss(extra=extra, bottom="feature"))
    x, y = random_batch(0)
    feed(solver.net, x, y)
    solver.step(1)
    reference = Reference(np.zeros((5, 3)))
    reference.step(solver.net.blobs["feature"].data, y)
    close(centers(solver.net), reference.centers)
    assert not solver.net.blobs["feature"].diff.any()


def test_weight_comes_from_the_layer_that_uses_the_loss(tmp_path):
    user = """layer { name: "twice" type: "Power" bottom: "center" top: "twice"
      power_param { scale: 2 } loss_weight: 3 }"""
    net = make_net(tmp_path, inputs() + center_loss(extra="loss_weight: 0") + user)
    x, y = random_batch(0)
    net.forward(x=x, y=y)
    expected = Reference(np.zeros((5, 3)), loss_weight=6).batch(x, y)
    close(net.backward()["x"], expected.gradient)


def test_an_empty_batch_does_nothing(tmp_path):
    solver = make_solver(tmp_path, inputs() + center_loss())
    feed(solver.net, np.zeros((0, 3)), np.zeros(0))
    solver.step(1)
    assert solver.net.blobs["center"].data == 0
    assert not centers(solver.net).any()


def test_a_short_last_batch_is_not_padded_with_class_zero(tmp_path):
    net = make_net(tmp_path, inputs() + center_loss())
    x, y = random_batch(0, rows=11)
    outputs, gradients = net.forward_backward_all(x=x, y=y)
    reference = Reference(np.zeros((5, 3)))
    steps = [reference.step(x[:8], y[:8]), reference.step(x[8:], y[8:])]
    close(outputs["center"], [step.loss for step in steps])
    close(gradients["x"], np.concatenate([step.gradient for step in steps]))
    close(centers(net), reference.centers)
    assert net.blobs["x"].shape == (8, 3)


def test_a_run_repeats_bit_for_bit(tmp_path):
    def train():
        net = make_net(tmp_path, inputs((6000, 64)) + center_loss("num_output: 40"))
        for step in range(3):
            feed(net, *random_batch(step, 6000, 64, 40))
            loss = float(net.forward()["center"])
            net.backward()
        return loss, centers(net).tobytes(), net.blobs["x"].diff.tobytes()

    assert train() == train()


def test_read_is_a_view_that_cannot_write(tmp_path):
    blob = make_net(tmp_path, inputs() + center_loss(), caffe.TEST).params["center"][0]
    view = blob.read()
    blob.data[0, 0] = 3
    assert view[0, 0] == 3
    with pytest.raises(ValueError, match="read-only"):
        view[0, 0] = 1
