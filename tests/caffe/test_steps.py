"""A step happens whole or not at all, and follows from the seed and iteration."""

import numpy as np
import pytest
from rig import (
    SOLVERS,
    center_loss,
    centers,
    close,
    feed,
    image_layer,
    inputs,
    joint_head,
    linear,
    make_net,
    make_solver,
    parameters,
    random_batch,
    run_caffe,
    write_images,
    write_solver,
)
from steps_rig import DROPOUT, NORM, whole_state

import caffe

pytestmark = pytest.mark.usefixtures("device")

SUMMED = 'layer { type: "Reduction" bottom: "f" top: "sum" loss_weight: 1 }\n'
TESTED = "test_iter: 1 test_interval: 100 test_initialization: false "


def edited(path, old, new):
    path.write_text(path.read_text().replace(old, new))
    return path


def step_on(solver, seed):
    feed(solver.net, *random_batch(seed))
    solver.step(1)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize("when", ["start", "forward", "backward", "gradients"])
def test_a_step_that_raises_leaves_no_trace(tmp_path, kind, when):
    layers = inputs() + NORM + DROPOUT + joint_head()
    solver, clean = (make_solver(tmp_path, layers, "iter_size: 2", kind) for _ in "ab")
    failing = False

    def hook(name, at=None):
        def run(layer=None):
            if failing and name == when and layer == at:
                raise RuntimeError

        return run

    solver.add_callback(hook("start"), hook("gradients"))
    solver.net.after_forward(hook("forward", len(solver.net.layers) - 1))
    solver.net.after_backward(hook("backward", 0))
    step_on(solver, 0)
    before, failing = whole_state(solver), True
    with pytest.raises(RuntimeError):
        step_on(solver, 1)
    assert whole_state(solver) == before
    failing = False
    step_on(solver, 2)
    step_on(clean, 0)
    step_on(clean, 2)
    close(parameters(solver.net), parameters(clean.net))


@pytest.mark.parametrize("head", [joint_head(), linear("f", "x", 2) + SUMMED])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_bad_batch_changes_nothing(tmp_path, head, value):
    solver = make_solver(tmp_path, inputs() + NORM + head)
    step_on(solver, 0)
    before = whole_state(solver)
    solver.net.blobs["x"].data[0, 0] = value
    with pytest.raises(caffe.Error, match="diverged"):
        solver.step(1)
    assert whole_state(solver) == before


@pytest.mark.parametrize("kind", SOLVERS)
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e25])
def test_a_bad_gradient_changes_nothing(tmp_path, kind, value):
    layers = inputs() + NORM + joint_head(width=20001)
    solver = make_solver(tmp_path, layers, "clip_gradients: 1", kind)
    step_on(solver, 0)
    before = whole_state(solver)

    def spoil():
        solver.net.params["feature"][0].diff[-1, -1] = value

    solver.add_callback(lambda: None, spoil)
    with pytest.raises(caffe.Error, match=r"gradient of layer 'feature'.* iteration 1"):
        step_on(solver, 1)
    assert whole_state(solver) == before


def test_a_diverged_command_fails_and_saves_nothing_bad(tmp_path):
    layers = """layer { type: "DummyData" top: "x" top: "y" dummy_data_param {
        shape { dim: [4, 3] } data_filler { value: 1 } } }
      layer { type: "EuclideanLoss" bottom: "f" bottom: "y" top: "loss" }"""
    layers = layers.replace("} } }", "} } }" + linear("f", "x", 3))
    path = write_solver(tmp_path, layers, "max_iter: 99 snapshot: 1")
    done = run_caffe("train", "-solver", edited(path, "0.05", "1000"))
    assert done.returncode == 1
    assert "training has diverged" in done.stderr
    models = list(tmp_path.glob("*.caffemodel"))
    assert 0 < len(models) < 99
    for model in models:
        net = caffe.Net(tmp_path / "net.prototxt", caffe.TEST, weights=model)
        assert np.isfinite(parameters(net)).all()


def test_the_closing_display_pass_changes_nothing(tmp_path):
    layers = inputs() + NORM + joint_head()
    solver = make_solver(tmp_path, layers, "max_iter: 2 display: 1")
    feed(solver.net, *random_batch(0))
    solver.solve()
    after = whole_state(solver)
    solver.restore(tmp_path / "run_iter_2.solverstate")
    assert whole_state(solver) == after


def test_test_nets_share_from_the_start(tmp_path):
    solver = make_solver(tmp_path, inputs() + NORM + joint_head(), TESTED)
    step_on(solver, 0)
    assert centers(solver.net).any()
    assert np.array_equal(parameters(solver.test_nets[0]), parameters(solver.net))


def test_a_test_only_layer_still_loads_its_weights(tmp_path):
    probe = linear("probe", "x", 2).replace("top:", "include { phase: TEST } top:")
    layers = inputs() + center_loss() + probe
    saved = make_net(tmp_path, layers, caffe.TEST)
    saved.params["probe"][0].data[...] = 3
    centers(saved)[...] = 4
    saved.save(tmp_path / "model")
    solver = make_solver(tmp_path, layers, TESTED + f'weights: "{tmp_path}/model"')
    assert np.array_equal(parameters(solver.test_nets[0]), parameters(saved))


def scheduled(folder, settings, kind="SGD"):
    path = write_solver(folder, inputs() + linear("f", "x", 2) + SUMMED, "", kind)
    return caffe.get_solver(edited(path, 'lr_policy: "multistep"', settings))


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ('"multistep" warmup_iter: 4', [0.25, 0.5, 0.75, 1, 1, 0.5]),
        ('"cosine" max_iter: 3', [1, 0.75, 0.25, 0, 0]),
        ('"cosine" max_iter: 5 warmup_iter: 2', [0.5, 1, 1, 0.75, 0.25, 0]),
        ('"cosine" max_iter: 2 warmup_iter: 4', [0.25, 0.5]),
    ],
)
@pytest.mark.parametrize("kind", SOLVERS)
def test_schedules_set_the_rate(tmp_path, settings, factors, kind):
    solver = scheduled(tmp_path, "lr_policy: " + settings, kind)
    by_hand = scheduled(tmp_path, 'lr_policy: "fixed"', kind)
    for i, factor in enumerate(factors):
        assert solver.lr == pytest.approx(0.05 * factor, abs=1e-8)
        by_hand.param.base_lr = 0.05 * factor
        step_on(solver, i)
        step_on(by_hand, i)
    close(parameters(solver.net), parameters(by_hand.net))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('lr_policy: "cosine"', "Set max_iter"),
        ('lr_policy: "fixed" warmup_iter: -1', "warmup_iter is -1"),
        ('lr_policy: "step"', "needs a stepsize"),
        ('lr_policy: "Cosine"', "lr_policy is 'Cosine'. Use fixed"),
        ("test_iter: 1", "no test_interval"),
        ("test_iter: -1 test_interval: 1", "test_iter is -1"),
        ('regularization_type: "l2"', "Use L1 or L2"),
    ],
)
def test_impossible_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(caffe.Error, match=message):
        scheduled(tmp_path, settings).step(1)


def masks(folder, rows, extra="", seed=7):
    """What two Dropout layers keep in each pass of two steps."""
    layers = inputs((rows, 500)) + "".join(
        DROPOUT.replace('top: "x"', f'top: "{top}"') for top in "ab"
    )
    path = edited(write_solver(folder, layers, extra), "seed: 7", f"seed: {seed}")
    solver, kept = caffe.get_solver(path), []
    net = solver.net
    net.blobs["x"].data[...] = 1

    def record(layer):
        if layer == len(net.layers) - 1:
            kept.append([net.blobs[top].data != 0 for top in "ab"])

    net.after_forward(record)
    solver.step(2)
    return np.array(kept).swapaxes(0, 1).reshape(2, 2, -1)


def test_dropout_masks_are_fair_and_independent(tmp_path):
    drawn = np.concatenate([masks(tmp_path, 80, seed=s).reshape(4, -1) for s in (0, 1)])
    # Four standard deviations of 40,000 draws.
    assert abs(drawn.mean(axis=1) - 0.75).max() < 0.009
    assert abs(np.corrcoef(drawn) - np.eye(8)).max() < 0.02


def test_dropout_under_iter_size_is_that_of_one_batch(tmp_path):
    assert np.array_equal(masks(tmp_path, 2, "iter_size: 3"), masks(tmp_path, 6))


def test_dropout_across_ranks_is_that_of_one_batch(tmp_path):
    shares = []
    caffe.set_solver_count(2)
    try:
        for rank in range(2):
            caffe.set_solver_rank(rank)
            shares.append(masks(tmp_path, 3))
    finally:
        caffe.set_solver_count(1)
        caffe.set_solver_rank(0)
    assert np.array_equal(np.concatenate(shares, axis=-1), masks(tmp_path, 6))


@pytest.mark.parametrize("solved", [False, True], ids=["no solver", "solver's net"])
@pytest.mark.parametrize("start", [None, "drop"])
def test_passes_by_hand_draw_anew(tmp_path, solved, start):
    layers = inputs((8, 50)) + DROPOUT
    net = make_solver(tmp_path, layers).net if solved else make_net(tmp_path, layers)
    seen = set()
    for _ in range(5):
        net.blobs["x"].data[...] = 1
        net.forward(start=start)
        seen.add(net.blobs["x"].data.tobytes())
    assert len(seen) == 5


def test_crops_and_mirrors_vary_with_the_step_and_the_seed(tmp_path):
    (tmp_path / "list").write_text(write_images(tmp_path, 1)[0])
    layers = image_layer(tmp_path / "list", 8).replace(
        "scale:", "crop_size: 2 mirror: true scale:"
    )
    batches, crops = set(), set()
    for seed in (0, 1):
        path = edited(write_solver(tmp_path, layers), "seed: 7", f"seed: {seed}")
        solver = caffe.get_solver(path)
        for _ in range(15):
            solver.step(1)
            batches.add(solver.net.blobs["x"].data.tobytes())
            crops.update(crop.tobytes() for crop in solver.net.blobs["x"].data)
    assert (len(batches), len(crops)) == (30, 3 * 3 * 2)
