"""Each layer of docs/forks.md, forward and backward, against fork_reference."""

import fork_reference as ref
import numpy as np
import pytest
from heads import layer
from rig import close, feed, inputs, make_net

import caffe

pytestmark = pytest.mark.usefixtures("device")
PHASES = pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST])
CLASSES = 5
Y = np.arange(24) % 4  # The last class has no row.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f").astype("d")


def run(folder, text, x, y=Y, blobs=(), phase=caffe.TRAIN):
    """The net after both passes of a layer named out, and the top's gradient."""
    net = make_net(folder, inputs(x.shape, np.shape(y)) + text, phase)
    feed(net, x, y)
    for blob, values in zip(net.params.get("out", []), blobs, strict=False):
        assert blob.data.shape == values.shape
        blob.data[...] = values
        blob.diff[...] = 1  # A gradient is added to what is there.
    net.forward()
    g = normal(*net.blobs["out"].data.shape, seed=9)
    net.blobs["out"].diff[...] = g
    net.backward()
    return net, g


def check(net, out, dx):
    close(net.blobs["out"].data, out)
    close(net.blobs["x"].diff, dx)


def check_stored(net, phase, given, constrained):
    """Training overwrites the first blob, and testing leaves it."""
    stored = net.params["out"][0].data
    if phase == caffe.TRAIN:
        close(stored, constrained)
    else:
        assert np.array_equal(stored, given)


@pytest.mark.parametrize("shape", [(4, 7), (2, 3, 2, 2)])
@pytest.mark.parametrize(
    ("kind", "settings", "divisor"),
    [
        ("NormL2", "", lambda s: np.sqrt(s + 1e-7)),
        ("L2Norm", "", lambda s: np.sqrt(np.maximum(s, 1e-12))),
        ("SimpleNormalize", "", np.sqrt),
        ("Normalization", "", np.sqrt),
        ("Normalization", "normalization_param { norm: L1 }", abs),
    ],
)
def test_spellings_of_normalization(tmp_path, kind, settings, divisor, shape):
    x = normal(*shape)
    x[0] *= 2**-8  # Short enough for an eps of 1e-7 to show.
    net, g = run(tmp_path, layer(kind, "x", "out", settings), x)
    check(net, *ref.normalize(x, g, divisor, l1=bool(settings)))
    assert not net.forward(x=0 * x, y=Y)["out"].any()


@PHASES
def test_normalized_inner_product(tmp_path, phase):
    x, w, bias = normal(24, 3), 3 * normal(CLASSES, 3, seed=1), normal(CLASSES)
    w = w.astype("f").astype("d")
    settings = "inner_product_param { num_output: 5 normalize: true }"
    text = layer("InnerProduct", "x", "out", settings)
    net, g = run(tmp_path, text, x, blobs=[w, bias], phase=phase)
    unit = w / ref.length(w)
    check(net, x @ unit.T + bias, g @ unit)
    close(net.params["out"][0].diff, 1 + g.T @ x)
    close(net.params["out"][1].diff, 1 + g.sum(0))
    check_stored(net, phase, w, unit)


@PHASES
@pytest.mark.parametrize(
    ("bounds", "low", "high"),
    [
        ("min_value: 0.25", 0.25, np.inf),
        ("max_value: 0", -np.inf, 0),
        ("min_value: -0.25 max_value: 0.5", -0.25, 0.5),
        ("min_value: 1 max_value: 0.5", 0.5, 0.5),
    ],
)
def test_clamped_scale(tmp_path, phase, bounds, low, high):
    x, scale, bias = normal(24, 6), normal(6), normal(6, seed=1)
    text = layer("Scale", "x", "out", f"scale_param {{ {bounds} bias_term: true }}")
    net, g = run(tmp_path, text, x, blobs=[scale, bias], phase=phase)
    clamped = scale.clip(low, high)
    check(net, x * clamped + bias, g * clamped)
    close(net.params["out"][0].diff, 1 + (g * x).sum(0))
    close(net.params["out"][1].diff, 1 + g.sum(0))
    check_stored(net, phase, scale, clamped)

    text = layer("Scale", "x y", "out", f"scale_param {{ {bounds} }}")
    net, g = run(tmp_path, text, x, scale, phase=phase)
    check(net, x * clamped, g * clamped)
    close(net.blobs["y"].diff, (g * x).sum(0))
    close(net.blobs["y"].data, clamped if phase == caffe.TRAIN else scale)


@PHASES
@pytest.mark.parametrize("in_test", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings", "rule", "margin"),
    [
        ("LabelSpecificAdd", "bias: -0.35", ref.label_specific_add, -0.35),
        ("LabelSpecificAdd", "bias: 0.2", ref.label_specific_add, 0.2),
        ("CosinAddm", "", ref.cosin_add_m, 0.5),
        ("CosinAddm", "m: 0.9", ref.cosin_add_m, 0.9),
    ],
)
def test_margins(tmp_path, kind, settings, rule, margin, phase, in_test):
    z = np.linspace(-0.97, 0.97, 24 * CLASSES).reshape(24, CLASSES)
    name = "cosin_add_m" if kind == "CosinAddm" else "label_specific_add"
    settings = f"{name}_param {{ {settings} transform_test: {in_test} }}"
    net, g = run(tmp_path, layer(kind, "x y", "out", settings), z, phase=phase)
    check(net, *(rule(z, Y, g, margin) if in_test or phase == caffe.TRAIN else (z, g)))


def sphere(settings=""):
    settings = f"margin_inner_product_param {{ num_output: {CLASSES} {settings} }}"
    return layer("MarginInnerProduct", "x y", "out lambda", settings)


@PHASES
@pytest.mark.parametrize("dim", [2, 70])
@pytest.mark.parametrize(
    ("m", "kind"), list(enumerate(["SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"], 1))
)
def test_margin_inner_product(tmp_path, m, kind, dim, phase):
    x, w = normal(24, dim), normal(CLASSES, dim, seed=1)
    text = sphere(f"type: {kind} base: 9 gamma: 0.5 power: 2 iteration: 5")
    net, g = run(tmp_path, text, x, blobs=[w], phase=phase)
    unit, lam = w / ref.length(w), 9 / 16
    scores, a, b = ref.sphere_scores(x, Y, unit, m, lam)
    dx, dw = ref.sphere_gradients(x, Y, unit, g, a, b, lam)
    check(net, scores, dx)
    close(net.params["out"][0].diff, 1 + dw)
    close(net.blobs["lambda"].data, [lam])
    check_stored(net, phase, w, unit)


def test_margin_inner_product_at_the_poles_and_at_zero(tmp_path):
    w = np.eye(CLASSES, 2)  # Three classes have no direction.
    x = np.array([[3.0, 0], [-3, 0], [0, 0], [1, 1]])
    net, _ = run(tmp_path, sphere("type: QUADRUPLE base: 0"), x, [0, 0, 0, 4], [w])
    close(net.blobs["out"].data[:3, 0], [3, -21, 0])
    assert np.isfinite(net.blobs["out"].data).all()
    assert np.isfinite(net.blobs["x"].diff).all()


def shared_centers(settings=""):
    settings = f"shared_center_loss_param {{ num_output: {CLASSES} {settings} }}"
    return layer("SharedCenterLoss", "x y", "out pull", settings)


@PHASES
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("kind", "margin"),
    [("L2", 0), ("L2", 2), ("L2", 99), ("COSINE", 0), ("COSINE", 0.7)],
)
def test_shared_center_loss(tmp_path, kind, margin, shared, phase):
    x, w, gamma = normal(24, 3), normal(CLASSES, 3, seed=1), 2 + normal(CLASSES)
    text = shared_centers(
        f"type: {kind} margin: {margin} gamma_shared: {shared} eps: 0.01"
    )
    net, g = run(tmp_path, text, x, blobs=[w, gamma], phase=phase)
    unit = w / (ref.length(w) + 0.01)
    loss, pull, dx, dgamma = ref.shared_center_loss(
        x, Y, unit, gamma, kind, margin, shared, 0.01
    )
    check(net, loss, g * dx)
    close(net.blobs["pull"].data, pull)
    assert (net.params["out"][0].diff == 1).all()
    close(net.params["out"][1].diff, 1 + dgamma)
    check_stored(net, phase, w, unit)


@pytest.mark.parametrize(
    "text", [sphere("type: TRIPLE"), shared_centers()], ids=["sphere", "centers"]
)
def test_ignored_rows_get_no_margin_and_no_pull(tmp_path, text):
    x, w = normal(24, 3), normal(CLASSES, 3, seed=1)
    text = text.replace("top:", "loss_param { ignore_label: -1 } top:", 1)
    net, g = run(tmp_path, text, x, np.full(24, -1), [w])
    unit = w / ref.length(w)
    check(net, *((x @ unit.T, g @ unit) if "lambda" in text else (0, 0 * x)))


@pytest.mark.parametrize("label", [-1, CLASSES, 0.5, np.nan])
@pytest.mark.parametrize(
    "text",
    [
        sphere(),
        shared_centers(),
        layer("LabelSpecificAdd", "x y", "out"),
        layer("CosinAddm", "x y", "out"),
    ],
    ids=["sphere", "centers", "add", "angle"],
)
def test_labels_are_checked(tmp_path, text, label):
    with pytest.raises(caffe.Error, match=r"'out'.*Row 1 has label"):
        run(tmp_path, text, normal(2, CLASSES), [0, label])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DepthwiseConvolution", "num_output: 6 group: 6 engine: CAFFE"),
        ("ConvolutionDepthwise", "num_output: 6"),
        ("ConvolutionDepthwise", "num_output: 4 group: 2"),
        ("ConvolutionDepthwise", ""),
    ],
)
@pytest.mark.parametrize(("stride", "pad"), [(1, 0), (2, 1)])
def test_depthwise(tmp_path, kind, settings, stride, pad):
    x, w, bias = normal(2, 6, 7, 5), normal(6, 1, 3, 3, seed=1), normal(6)
    settings += f" stride: {stride} pad: {pad}" if pad else ""
    text = layer(kind, "x", "out", f"convolution_param {{ kernel_size: 3 {settings} }}")
    net, g = run(tmp_path, text, x, blobs=[w, bias])
    out, dx, dw = ref.depthwise(x, w, g, stride, pad)
    check(net, out + bias[:, None, None], dx)
    close(net.params["out"][0].diff, 1 + dw)
    assert net.layer_dict["out"].type == "Convolution"


@pytest.mark.parametrize("shape", [(2, 12, 3, 5), (3, 12)])
@pytest.mark.parametrize("groups", [1, 3, 4])
def test_shuffle_channel(tmp_path, groups, shape):
    x, n = normal(*shape), 12 // groups
    settings = f"shuffle_channel_param {{ group: {groups} }}"
    net, g = run(tmp_path, layer("ShuffleChannel", "x", "out", settings), x)
    places = [j * groups + i for i in range(groups) for j in range(n)]
    check(net, x[:, np.argsort(places)], g[:, places])


@pytest.mark.parametrize(
    ("settings", "axes"),
    [
        ("", 3),
        ("flip_height: true", (2, 3)),
        ("flip_height: true flip_width: false", 2),
        ("flip_width: false", ()),
    ],
)
def test_flip(tmp_path, settings, axes):
    x = normal(2, 3, 4, 5)
    net, g = run(tmp_path, layer("Flip", "x", "out", f"flip_param {{{settings}}}"), x)
    check(net, np.flip(x, axes), np.flip(g, axes))


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("least", [False, True])
def test_min_is_better(tmp_path, least, top_k):
    x = normal(24, CLASSES)
    settings = f"accuracy_param {{ min_is_better: {least} top_k: {top_k} }}"
    net = make_net(
        tmp_path, inputs(x.shape) + layer("Accuracy", "x y", "out", settings)
    )
    best = np.argsort(x if least else -x)[:, :top_k]
    close(net.forward(x=x, y=Y)["out"], (best == Y[:, None]).any(1).mean())


def test_gaussian_unitball(tmp_path):
    caffe.set_random_seed(1)
    settings = """inner_product_param { num_output: 2000
      weight_filler { type: "gaussian_unitball" } }"""
    net = make_net(tmp_path, inputs() + layer("InnerProduct", "x", "out", settings))
    w = net.params["out"][0].data
    close(ref.length(w), 1)
    # On a sphere in three dimensions, each coordinate is uniform.
    assert abs(np.sort(w, 0) - np.linspace(-1, 1, 2000)[:, None]).max() < 0.08
