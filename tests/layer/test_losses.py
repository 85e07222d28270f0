"""The layers of docs/losses.md, against PyTorch and pytorch-metric-learning."""

import numpy as np
import pytest
from heads import classifier_head, layer, pair_head
from rig import close, feed, inputs, make_net, make_solver, random_batch

import caffe

torch = pytest.importorskip("torch")
pytest.importorskip("pytorch_metric_learning")
from pytorch_metric_learning import distances, losses, miners, reducers  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")
IGNORE = "loss_param { ignore_label: -1 }"


def batches(classes=5):
    x, y = random_batch(0, rows=24, dim=19, classes=classes)
    zero = x.copy()
    zero[3] = 0
    return {
        "mixed": (x, y),
        "one class": (x, np.ones_like(y)),
        "no positive pair": (x[:classes], np.arange(classes)),
        "one row": (x[:1], y[:1]),
        "a zero feature": (zero, y),
    }


def passes(net, x, y, top):
    feed(net, x, y)
    loss = float(net.forward(blobs=[top])[top])
    net.clear_param_diffs()
    net.backward()
    return loss, net.blobs["x"].diff


def exact(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def unit(x):
    return x / torch.sqrt((x * x).sum(1, keepdim=True) + 1e-12)


def agree(found, expected):
    """Row by row, since a zero feature's gradient is a million times the others'."""
    size = np.maximum(np.abs(expected.numpy()).max(1, keepdims=True), 0.1)
    close(found / size, expected.numpy() / size)


@pytest.mark.parametrize("case", batches())
@pytest.mark.parametrize("on_unit", [True, False])
@pytest.mark.parametrize("kind", ["TRIPLET", "CONTRASTIVE"])
def test_pair_losses_match_metric_learning(tmp_path, kind, on_unit, case):
    x, y = batches()[case]
    # No round margin: a zero feature is exactly 1 from every unit one.
    margin = 0.2 if kind == "TRIPLET" else 1.3 if on_unit else 6
    head = pair_head(f"type: {kind} margin: {margin}", on_unit, extra="loss_weight: 3")
    loss, gradient = passes(make_net(tmp_path, inputs(x.shape) + head), x, y, "pairs")

    features, labels = exact(x), torch.tensor(y)
    rows = unit(features) if on_unit else features
    distance = distances.LpDistance(normalize_embeddings=False)
    if kind == "TRIPLET":
        hardest = miners.BatchHardMiner(distance=distance)(rows, labels)
        expected = losses.TripletMarginLoss(
            margin, distance=distance, reducer=reducers.MeanReducer()
        )(rows, labels, hardest)
    else:
        expected = losses.ContrastiveLoss(0, margin, distance=distance)(rows, labels)
    (3 * expected).backward()
    close(loss, expected.item())
    assert loss > 0 or case != "mixed"
    if (kind, on_unit, case) == ("TRIPLET", True, "a zero feature"):
        # All rows tie for the hardest of the zero one, so rounding picks them.
        assert np.isfinite(gradient).all()
    else:
        agree(gradient, features.grad)


@pytest.mark.parametrize("case", batches())
@pytest.mark.parametrize("kind", ["cosface", "arcface"])
def test_margin_heads_match_metric_learning(tmp_path, kind, case):
    x, y = batches()[case]
    net = make_net(tmp_path, inputs(x.shape) + classifier_head(kind, 5))
    (weights,) = net.params["scores"]
    weights.data[y[0]] = -x[0] + 0.1  # Past the angle at which ArcFace falls back.
    loss, gradient = passes(net, x, y, "loss")

    peer = (
        losses.CosFaceLoss(5, 19, margin=0.35, scale=30)
        if kind == "cosface"
        else losses.ArcFaceLoss(5, 19, margin=np.degrees(0.5), scale=30)
    )
    peer.W.data = torch.tensor(weights.data.T, dtype=torch.float64)
    features = exact(x)
    expected = peer(features, torch.tensor(y))
    expected.backward()
    close(loss, expected.item())
    agree(weights.diff, peer.W.grad.T)
    # The peer divides a zero feature by 1e-12, and Normalize by its root.
    features.grad[~x.any(1)] *= 1e-6
    agree(gradient, features.grad)


@pytest.mark.parametrize("shape", [(6, 5), (2, 5, 3)])
def test_label_smoothing_matches_pytorch(tmp_path, shape):
    x = np.random.default_rng(0).normal(size=shape).astype("f") * 3
    y = np.array([0, 4, -1, 2, 2, 1]).reshape(shape[:1] + shape[2:])
    head = layer(
        "SoftmaxWithLoss", "x y", "loss", IGNORE + "softmax_param {label_smoothing: .1}"
    )
    net = make_net(tmp_path, inputs(shape, y.shape) + head)
    loss, gradient = passes(net, x, y, "loss")
    scores = exact(x)
    expected = torch.nn.functional.cross_entropy(
        scores, torch.tensor(y), ignore_index=-1, label_smoothing=0.1
    )
    expected.backward()
    close(loss, expected.item())
    close(gradient, scores.grad)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("kind", ["L2", "L1"])
def test_normalize_and_its_norms(tmp_path, kind, per_sample, in_place):
    x, dy = np.random.default_rng(0).normal(size=(2, 2, 5, 3, 2)).astype("f")
    top = "copy" if in_place else "out"
    settings = f'normalize_type: "{kind}" per_sample: {per_sample} coeff: -2'
    head = layer("Bias", "x", "copy") + layer(
        "Normalize", "copy", f"{top} r", f"normalize_param {{ {settings} }}", "unit"
    )
    net = make_net(tmp_path, inputs(x.shape) + head)
    net.blobs["x"].data[...] = x
    net.forward()
    net.blobs[top].diff[...] = dy
    net.blobs["r"].diff[...] = 1  # Without bp_norm it must count for nothing.
    net.backward()

    values = exact(x)
    axes = (1, 2, 3) if per_sample else (1,)
    norms = torch.linalg.vector_norm(values, int(kind[1]), axes, keepdim=True)
    (-2 * values / norms).backward(torch.tensor(dy))
    close(net.blobs[top].data, (-2 * values / norms).detach())
    assert net.blobs["r"].data.shape == norms.shape
    close(net.blobs["r"].data, norms.detach())
    close(net.blobs["x"].diff, values.grad)


def test_fix_gradient_leaves_out_the_division(tmp_path):
    x, y = random_batch(0)
    gradients = []
    for fix in (False, True):
        head = layer("Normalize", "x", "u", f"normalize_param {{fix_gradient: {fix}}}")
        net = make_net(tmp_path, inputs() + head + pair_head("", False, "u"))
        gradients.append(passes(net, x, y, "pairs")[1])
    close(gradients[1], gradients[0] * np.linalg.norm(x, axis=1, keepdims=True))


def margin_layer(settings):
    return layer("Margin", "x y", "z bias", f"margin_param {{ {settings} }} {IGNORE}")


@pytest.mark.parametrize(
    ("phase", "settings", "expected"),
    [
        (caffe.TRAIN, "", [-0.15, 0.65, 0.5]),
        (caffe.TRAIN, "only_above_margin: true", [0.2, 0.65, 0.5]),
        (caffe.TRAIN, "type: ANGLE", [np.cos(np.arccos(0.2) + 0.5), np.cos(0.5), 0.5]),
        (caffe.TEST, "", [0.2, 1, 0.5]),
        (caffe.TEST, "in_test: true scale: 2", [-0.5, 0.3, 0.5]),
    ],
)
def test_which_scores_get_a_margin(tmp_path, phase, settings, expected):
    net = make_net(tmp_path, inputs((3, 2)) + margin_layer(settings), phase)
    feed(net, [[0.2, 0.3], [1.0000001, 0.3], [0.5, 0.3]], [0, 0, -1])
    close(net.forward()["z"], np.stack([expected, [0.3] * 3], 1))
    net.blobs["z"].diff[...] = 1
    net.backward()
    assert np.abs(net.blobs["x"].diff).max() < 2  # Also where the cosine passed 1.


def test_annealing_follows_the_iteration_across_a_resume(tmp_path):
    settings = "margin: 0.1 annealing { gamma: 0.05 start: 2 min: 0.2 max: 0.33 }"
    text = inputs() + margin_layer(settings)
    solver, found = make_solver(tmp_path, text, "iter_size: 2 snapshot: 3"), []
    for step in range(6):
        if step == 3:
            solver = make_solver(tmp_path, text, "iter_size: 2")
            solver.restore(tmp_path / "run_iter_3.solverstate")
        solver.step(1)
        found.append(-solver.net.blobs["z"].data[0, 0])
        close(solver.net.blobs["bias"].data, [-found[-1]])
    close(found, np.clip(1.1 - 1 / (1 + 0.05 * np.arange(2, 8)), 0.2, 0.33))


@pytest.mark.parametrize("kind", ["TRIPLET", "CONTRASTIVE"])
def test_pairs_keep_their_digits_far_from_the_origin(tmp_path, kind):
    x, y = random_batch(0, rows=12, dim=40, classes=3)
    x = np.round(x * 64) / 512
    x[1], y[1] = x[0], y[0]  # An image drawn twice.
    net = make_net(tmp_path, inputs(x.shape) + pair_head(f"type: {kind}", unit=False))
    loss, gradient = passes(net, x, y, "pairs")
    gradient = gradient.copy()
    moved = passes(net, x + 32, y, "pairs")
    close(moved[0], loss)
    close(moved[1], gradient)


@pytest.mark.parametrize("kind", ["TRIPLET", "CONTRASTIVE"])
def test_pairs_skip_ignored_rows_and_show_nan(tmp_path, kind):
    x, y = random_batch(0, rows=12, classes=3)
    y[:3] = -1
    net = make_net(tmp_path, inputs(x.shape) + pair_head(f"type: {kind}", extra=IGNORE))
    loss, gradient = passes(net, x, y, "pairs")
    assert not gradient[:3].any()
    gradient = gradient[3:].copy()
    kept = passes(net, x[3:], y[3:], "pairs")
    close(kept[0], loss)
    close(kept[1], gradient)
    x[5] = np.nan
    assert np.isnan(passes(net, x, y, "pairs")[0])


@pytest.mark.parametrize("label", [-1, 0.5, np.nan, 2e7])
@pytest.mark.parametrize(
    "head",
    [
        pair_head(""),
        layer("Margin", "x y", "z"),
        classifier_head("softmax", 3, sampled=2),
        layer("SoftmaxWithLoss", "x y", "z", "softmax_param { label_smoothing: 0.1 }"),
    ],
    ids=["pairs", "margin", "sampled", "smoothed"],
)
def test_labels_are_checked(tmp_path, head, label):
    net = make_net(tmp_path, inputs() + head)
    net.blobs["y"].data[6] = label
    with pytest.raises(caffe.Error, match="Row 6 has label"):
        net.forward()


@pytest.mark.parametrize(
    ("kind", "bottoms", "settings", "message"),
    [
        ("Normalize", "x", 'normalize_param { normalize_type: "l3" }', '"L2" or "L1"'),
        ("Normalize", "x", "normalize_param { coeff: 0 }", "coeff is 0"),
        ("Normalize", "x", "normalize_param { eps: -1 }", "eps is -1"),
        ("Normalize", "y", "", "a row of values"),
        ("Margin", "x y", "margin_param { type: ANGLE margin: 28.6 }", "radians"),
        ("Margin", "x y", "margin_param { scale: 0 }", "scale is 0"),
        ("Margin", "y x", "", "labels go second"),
        ("PairLoss", "x x", "", "one label for each row"),
        ("PairLoss", "x y", "pair_loss_param { margin: -1 }", "margin is -1"),
        ("SoftmaxWithLoss", "x y", "softmax_param { label_smoothing: 10 }", "0 and 1"),
        ("Classifier", "x", "", "num_output is 0"),
        ("Classifier", "x", "classifier_param { sampled_classes: 2 }", "the labels"),
        ("Classifier", "x y", "classifier_param { sampled_classes: 2 }", "second top"),
        ("Classifier", "x y", "classifier_param { summary: true }", "phase: TEST"),
    ],
)
def test_bad_settings_are_refused(tmp_path, kind, bottoms, settings, message):
    with pytest.raises(caffe.Error, match=message):
        make_net(tmp_path, inputs() + layer(kind, bottoms, "z", settings))


@pytest.mark.parametrize("head", [pair_head(""), classifier_head("cosface", 5, 3)])
def test_backward_needs_its_forward(tmp_path, head):
    net = make_net(tmp_path, inputs() + head)
    net.forward()
    feed(net, *random_batch(0, rows=50))
    net.reshape()
    with pytest.raises(caffe.Error, match="Run forward first"):
        net.backward()
