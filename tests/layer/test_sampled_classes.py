"""The sampled classifier of docs/losses.md."""

import shutil
import sys

import numpy as np
import pytest
from heads import classifier_head, layer, pair_head
from rig import (
    SOLVERS,
    close,
    data_layer,
    feed,
    inputs,
    linear,
    make_net,
    make_solver,
    mpirun,
    parameters,
    random_batch,
    run,
    run_caffe,
    write_lmdb,
    write_solver,
)

import caffe

LOSSES = ["softmax", "cosface", "arcface"]
IGNORE = "loss_param { ignore_label: -1 }"
CLASSES = 40
needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")


@pytest.fixture
def records(tmp_path):
    x, y = random_batch(0, rows=96, dim=6, classes=CLASSES)
    y[::11] = -1
    return write_lmdb(tmp_path / "db", x, y), x, y


def model(db, batch, loss, sampled, extra=""):
    head = classifier_head(loss, CLASSES, sampled, "feature", IGNORE + extra, scale=8)
    return data_layer(db, batch) + linear("feature", "x", 5) + head


def columns(net):
    return net.blobs["classes"].data.astype(int)


@pytest.mark.parametrize(
    ("kind", "loss", "sampled", "extra"),
    [(kind, "softmax", CLASSES, "") for kind in SOLVERS]
    + [
        ("SGD", "cosface", 1000, "iter_size: 3 warmup_iter: 4"),
        ("Adam", "arcface", CLASSES, "iter_size: 2 clip_gradients: 0.5"),
        ("SGD", "softmax", CLASSES, 'regularization_type: "L1" clip_gradients: 0.3'),
    ],
)
def test_sampling_every_class_is_the_full_classifier(
    tmp_path, device, records, kind, loss, sampled, extra
):
    extra += f" solver_mode: {device.upper()}"
    found = []
    for count in (sampled, 0):
        text = model(records[0], 8, loss, count).replace(
            "classifier_param", "param { lr_mult: 2 decay_mult: 3 } classifier_param"
        )
        if loss == "softmax" and not count:  # Caffe's own layer.
            text = text[: text.index('layer { name: "scores"')]
            text += linear("scores", "feature", CLASSES).replace(
                "inner_product_param",
                "param { lr_mult: 2 decay_mult: 3 } inner_product_param",
            )
            text += layer("SoftmaxWithLoss", "scores y", "loss", IGNORE)
        solver = make_solver(tmp_path, text, extra, kind)
        start = parameters(solver.net)
        solver.step(12)
        found.append(parameters(solver.net) - start)
    assert np.abs(found[1]).max() > 1e-4
    close(*(change / np.abs(found[1]).max() for change in found))


def reference_loss(torch, loss, feature, tables, classes, labels):
    """The float64 loss over these classes alone."""
    valid = labels >= 0
    feature, rows = feature[valid], tables[0][classes]
    target = torch.tensor(labels[valid][:, None] == classes[None])
    if loss == "softmax":
        scores = feature @ rows.T + tables[1][classes]
    else:
        cosine = torch.cosine_similarity(feature[:, None], rows[None], dim=2)
        angle = torch.acos(cosine) + 0.5
        turned = torch.where(angle < np.pi, angle.cos(), cosine - 0.5 * np.sin(0.5))
        lowered = cosine - 0.35 if loss == "cosface" else turned
        scores = 8 * torch.where(target, lowered, cosine)
    return (scores.logsumexp(1) - scores[target]).mean()


@pytest.mark.parametrize(
    ("loss", "kind", "passes"),
    [(loss, "SGD", 1) for loss in LOSSES]
    + [("softmax", "Adam", 1), ("softmax", "SGD", 3), ("arcface", "SGD", 2)],
)
def test_many_steps_match_float64(tmp_path, device, records, loss, kind, passes):
    torch = pytest.importorskip("torch")
    db, x, y = records
    extra = f"iter_size: {passes} solver_mode: {device.upper()}"
    solver = make_solver(tmp_path, model(db, 8, loss, 12), extra, kind)
    net, drawn = solver.net, []
    last = len(net.layers) - 1
    net.after_forward(lambda i: drawn.append(columns(net)) if i == last else None)
    blobs = [*net.params["feature"], *net.params["scores"]]
    values = [torch.tensor(b.data, dtype=torch.float64).requires_grad_() for b in blobs]
    history = [torch.zeros(2, *value.shape, dtype=torch.float64) for value in values]

    for step in range(40):
        drawn.clear()
        solver.step(1)
        assert len(drawn) == passes
        for i, classes in enumerate(drawn):
            batch = (np.arange(8) + 8 * (step * passes + i)) % len(y)
            assert len(set(classes)) == 12
            feature = torch.tensor(x[batch]).double() @ values[0].T + values[1]
            total = reference_loss(torch, loss, feature, values[2:], classes, y[batch])
            (total / passes).backward()
        rate = 0.05 if step < 5 else 0.025
        for i, (value, (mean, square)) in enumerate(zip(values, history, strict=True)):
            rows = np.unique(drawn) if i >= 2 else slice(None)
            gradient = (value.grad + 0.01 * value.data)[rows]
            if kind == "SGD":
                change = mean[rows] = 0.9 * mean[rows] + rate * gradient
            else:
                mean[rows] = 0.9 * mean[rows] + 0.1 * gradient
                square[rows] = 0.999 * square[rows] + 0.001 * gradient**2
                bias = np.sqrt(1 - 0.999 ** (step + 1)) / (1 - 0.9 ** (step + 1))
                change = rate * bias * mean[rows] / (square[rows].sqrt() + 1e-8)
            value.data[rows] -= change
            value.grad = None
    for blob, value in zip(blobs, values, strict=True):
        close(blob.data, value.data.numpy())


def test_it_learns_when_nothing_below_it_does(tmp_path, records):
    found = []
    for sampled in (CLASSES, 0):
        head = classifier_head("softmax", CLASSES, sampled, extra=IGNORE)
        solver = make_solver(tmp_path, data_layer(records[0], 8) + head)
        solver.step(5)
        found.append(parameters(solver.net))
    close(*found)


def test_the_others_are_drawn_evenly_and_alone_stand_still(tmp_path):
    head = classifier_head("softmax", CLASSES, 10)
    solver = make_solver(tmp_path, inputs((4, 3)) + head)
    feed(solver.net, random_batch(0, rows=4)[0], [7, 39, 7, 0])
    table, counts = solver.net.params["scores"][0].data, np.zeros(CLASSES)
    for _ in range(1000):
        before = table.copy()
        solver.step(1)
        moved = np.flatnonzero((table != before).any(1))
        assert list(moved) == sorted(columns(solver.net))
        counts[moved] += 1
    assert list(counts[[0, 7, 39]]) == [1000] * 3
    share = 7 / 37
    deviations = (np.delete(counts, [0, 7, 39]) - 1000 * share) / np.sqrt(
        1000 * share * (1 - share)
    )
    assert np.abs(deviations).max() < 4


def test_a_batch_with_more_classes_scores_its_own(tmp_path):
    solver = make_solver(tmp_path, inputs() + classifier_head("cosface", CLASSES, 3))
    net = solver.net
    for labels, width in (([9, 8, 7, 6, 9, 30, 8, 7], 5), ([5] * 8, 3)):
        feed(net, random_batch(0)[0], labels)
        solver.step(1)
        assert net.blobs["scores"].data.shape == (8, width)
        assert list(columns(net)[net.blobs["column"].data.astype(int)]) == labels


def test_a_width_that_varies_trains_alike_in_shared_memory(tmp_path, records):
    found = []
    for share in (False, True):
        solver = make_solver(tmp_path, model(records[0], 8, "arcface", 6))
        if share:
            solver.net.share_memory()
        solver.step(12)
        found.append(parameters(solver.net))
    assert np.array_equal(*found)


@pytest.mark.parametrize(
    ("kind", "extra"), [("SGD", "iter_size: 2"), ("Adam", "snapshot_format: HDF5")]
)
def test_caffe_train_resumes_exactly(tmp_path, records, kind, extra):
    text = model(records[0], 8, "softmax", 12)
    path = write_solver(tmp_path, text, f"{extra} snapshot: 4 max_iter: 9", kind)
    suffix, ends = ".h5" * ("HDF5" in extra), []
    for resume in ([], ["-snapshot", tmp_path / f"run_iter_4.solverstate{suffix}"]):
        result = run_caffe("train", "-solver", path, *resume)
        assert result.returncode == 0, result.stderr[-2000:]
        # The model holds no history, so a plain InnerProduct takes it.
        deploy = inputs((1, 6)) + linear("feature", "x", 5)
        net = make_net(tmp_path / "db", deploy + linear("scores", "feature", CLASSES))
        net.copy_from(end := tmp_path / f"run_iter_9.caffemodel{suffix}")
        ends.append(parameters(net))
        end.unlink()
    assert np.array_equal(*ends)


def test_nothing_moves_without_a_step_that_succeeds(tmp_path):
    text = inputs() + classifier_head("softmax", CLASSES, 12)
    solver = make_solver(tmp_path, text)
    x, y = random_batch(0)
    for net in (make_net(tmp_path, text), solver.net):
        start = parameters(net)
        feed(net, x, y)
        net.forward()
        net.backward()
        assert np.array_equal(parameters(net), start)
    solver.net.blobs["x"].data[0] = np.inf
    with pytest.raises(caffe.Error, match="diverged"):
        solver.step(1)
    assert np.array_equal(parameters(solver.net), start)


@pytest.mark.parametrize("rows", ["bias_term: true", "unit_rows: true"])
@pytest.mark.parametrize("classes", [1, 7, 9000])
def test_a_summary_is_the_loss_and_accuracy_of_all_classes(
    tmp_path, device, rows, classes
):
    def classifier(tops, more):
        settings = f"classifier_param {{ num_output: {classes} {rows} {more} }}"
        return layer("Classifier", "x y", tops, settings + IGNORE)

    text = inputs((30, 8)) + classifier("scores column", "sampled_classes: 3")
    text += classifier("summary right", "summary: true")
    text += layer("SoftmaxWithLoss", "scores column", "loss", IGNORE)
    text += layer(
        "Accuracy", "scores y", "accuracy", "accuracy_param {ignore_label: -1}"
    )
    net = make_net(tmp_path, text, caffe.TEST)
    rng = np.random.default_rng(0)
    for one, other in zip(net.params["scores"], net.params["summary"], strict=True):
        one.data[...] = other.data[...] = rng.normal(size=one.data.shape)
    y = rng.integers(classes, size=30)
    x = net.params["scores"][0].data[y] + rng.normal(size=(30, 8)) * 0.3
    y[:5], y[5:10] = -1, classes - 1
    feed(net, 2 * x, y)
    found = net.forward()
    close([found["summary"], found["right"]], [found["loss"], found["accuracy"]])
    assert classes == 1 or 0 < found["right"] < 1


def test_limits_are_refused_at_once(tmp_path):
    with pytest.raises(caffe.Error, match="summary: true"):
        head = classifier_head("softmax", 300_000, 100)
        make_net(tmp_path, inputs((1000, 1)) + head, caffe.TEST)
    with pytest.raises(caffe.Error, match="such as -1"):
        head = classifier_head("softmax", 9, 4, extra="loss_param { ignore_label: 2 }")
        make_net(tmp_path, inputs() + head)


# Saves each rank's weights, with the bytes that it gathers in a step and the values
# that it averages.
RANK = """if True:
    import sys, numpy, caffe
    join, sent = caffe._caffe._join, []
    caffe._caffe._join = lambda solver, gather, *more: join(
        solver, lambda mine: sent.append(len(mine)) or gather(mine), *more)
    world = caffe.mpi.world()
    for path in sys.argv[1:]:
        solver = world.solver(path)
        solver.step(8)
        sent.clear()
        solver.step(1)
        values = [b.data.ravel() for p in solver.net.params.values() for b in p]
        sizes = [sum(sent), sum(b.count for b in solver.net._learnable)]
        numpy.savez(f"{path}.{world.rank}", numpy.concatenate(values), sizes)"""


def on_ranks(ranks, solvers):
    result = run(*mpirun(ranks), sys.executable, "-c", RANK, *solvers)
    assert result.returncode == 0, result.stderr[-3000:]
    return [
        [list(np.load(f"{solver}.{rank}.npz").values()) for rank in range(ranks)]
        for solver in solvers
    ]


@needs_mpi
def test_ranks_equal_one_large_batch(tmp_path, records):
    def case(name, batch):
        loss, pairs, extra = cases[name]
        text = model(records[0], batch, loss, 14)
        text += pair_head(f"type: {pairs}", bottom="feature", extra=IGNORE)
        return write_solver(tmp_path / f"{name}{batch}", text, extra)

    cases = {
        "plain": ("softmax", "TRIPLET", ""),
        "passes": ("arcface", "CONTRASTIVE", "iter_size: 2 clip_gradients: 1"),
    }
    found = on_ranks(3, [case(name, 4) for name in cases])
    for name, ranks in zip(cases, found, strict=True):
        solver = caffe.get_solver(case(name, 12))
        solver.step(9)
        close(ranks[0][0], parameters(solver.net))
        assert all(np.array_equal(weights, ranks[0][0]) for weights, _ in ranks)


@needs_mpi
def test_ranks_send_the_same_at_any_class_count(tmp_path):
    db = write_lmdb(tmp_path / "db", *random_batch(0, rows=40, dim=2, classes=10_000))
    solvers = [
        write_solver(
            tmp_path / str(classes),
            data_layer(db, 4) + classifier_head("cosface", classes, 100),
        )
        for classes in (10_000, 1_000_000)
    ]
    few, many = ([list(sent) for _, sent in ranks] for ranks in on_ranks(2, solvers))
    assert few == many
    gathered, dense = few[0]
    assert dense == 0
    assert 100 * (4 + 2 * 4) <= gathered < 100 * (4 + 2 * 4) + 100
