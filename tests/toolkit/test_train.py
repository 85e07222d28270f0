import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from runs import history, stopped_at
from samples import (
    COMMAND,
    TINY,
    flags,
    run_caffe,
    run_cli,
    wait_for,
    weights,
    write_folders,
)

import caffe
import centerloss
from caffe import layers as L
from centerloss import Dataset, Error, Model
from centerloss.data.images import ImageFormat
from centerloss.nets import builder, loading
from centerloss.nets.weights import read_weights
from centerloss.run import Run


def files(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def with_dropout(net, images):
    net.hidden = L.InnerProduct(images, num_output=9, weight_filler={"type": "xavier"})
    net.bent = L.TanH(net.hidden, in_place=True)
    net.dropped = L.Dropout(net.bent, in_place=True, dropout_ratio=0.1)
    return net.dropped


def test_a_run_learns_and_records_both_losses(trained, data):
    curves = history(trained)
    assert curves["softmax_loss"][-1][1] < curves["softmax_loss"][0][1] / 5
    assert curves["center_loss"][-1][0] == 60 and curves["center_loss"][-1][1] > 0
    assert curves["accuracy"][-1][1] > 0.9
    assert (trained / "curves.png").stat().st_size > 5000
    assert "Iteration 0" in (trained / "caffe.log").read_text()


EVERYTHING = {
    "loss": "cosface+center+contrastive",
    "neck": True,
    "smoothing": 0.1,
    "sampled_classes": 6,
    "augment": "affine,crop,erase,mirror,colour",
    "optimizer": "adam",
    "schedule": "cosine",
    "iter_size": 2,
    "steps": 20,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "triplet"},
        {"loss": "contrastive+center"},
        {"loss": "cosface:scale=8", "sampled_classes": 6, "per_class": 4},
        {"loss": "arcface:scale=8+center", "optimizer": "adam", "rate": 0.01},
        {"loss": "softmax+center+triplet", "neck": True, "smoothing": 0.1},
    ],
)
def test_each_loss_learns_and_predicts(data, photos, tmp_path, settings):
    model = centerloss.train(data, tmp_path / "run", **TINY | settings)
    found = model.predict(photos / "known/test")
    assert np.mean([f"/{best.name}/" in best.image for (best,) in found]) > 0.85
    curves = {f"{term.split(':')[0]}_loss" for term in settings["loss"].split("+")}
    assert set(history(tmp_path / "run")) == curves | {"center_loss", "accuracy"}


@pytest.mark.parametrize("settings", [{"steps": 20}, EVERYTHING])
def test_the_caffe_binary_trains_the_written_files_to_the_same_model(
    data, tmp_path, settings
):
    run = tmp_path / "run"
    ours = weights(centerloss.train(data, run, **TINY | settings))
    for file in run.glob("snapshots/*"):
        file.unlink()
    log = run_caffe("train", "-solver", run / "solver.prototxt").stderr
    assert "accuracy = " in log
    theirs = read_weights(run / "snapshots/model_iter_20.caffemodel")
    for name, blobs in ours.items():
        np.testing.assert_allclose(theirs[name][0], blobs[0], atol=1e-5, err_msg=name)


def test_resuming_is_exact_with_everything_that_is_random(data, tmp_path):
    settings = TINY | EVERYTHING | {"backbone": with_dropout}
    with stopped_at(7):
        centerloss.train(data, tmp_path / "run", **settings)
    resumed = centerloss.train(data, tmp_path / "run", resume=True)
    unbroken = centerloss.train(data, tmp_path / "unbroken", **settings)
    np.testing.assert_equal(weights(resumed), weights(unbroken))


def test_the_seed_changes_the_order_of_the_data(trained, data, tmp_path):
    def first_loss(seed, **more):
        out = tmp_path / f"{seed}{len(more)}"
        more |= {"weights": trained, "steps": 1, "batch_size": 8}
        centerloss.train(data, out, seed=seed, **more)
        return history(out)["softmax_loss"][0][1]

    assert first_loss(1) != first_loss(2)
    assert first_loss(1, shuffle=False) == first_loss(2, shuffle=False)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_resuming_gives_the_model_of_an_unbroken_run(data, tmp_path, stop):
    run, settings = tmp_path / "run", TINY | {"steps": 10**6, "drop_at": 1, "warmup": 5}
    command = [*COMMAND, "train", data, run, *flags(settings), "--snapshot-seconds=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: list(run.glob("snapshots/*.solverstate")), process)
            with pytest.raises(Error, match="another process"):
                centerloss.train(data, run, resume=True)
            process.send_signal(stop)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    if stop != signal.SIGKILL:
        assert process.returncode == 130 and "--resume" in errors
    stopped = Model(run)
    steps = max(stopped.run.solver_states()) + 15
    resumed = centerloss.train(data, run, resume=True, steps=steps)
    settings |= {"steps": steps, "drop_at": ()}
    unbroken = centerloss.train(data, tmp_path / "unbroken", **settings)
    np.testing.assert_equal(weights(resumed), weights(unbroken))
    recorded = [step for step, _ in history(run)["softmax_loss"]]
    assert recorded == sorted(set(recorded)) and recorded[-1] == steps
    assert len(list(run.glob("snapshots/*.solverstate"))) <= 2


def test_a_run_resumes_after_it_and_its_data_have_moved(data, tmp_path):
    shutil.copytree(data, tmp_path / "old/data")
    centerloss.train(tmp_path / "old/data", tmp_path / "old/run", **TINY)
    new = (tmp_path / "old").rename(tmp_path / '新 "place", #2')
    model = centerloss.train(new / "data", new / "run", resume=True, steps=70)
    assert model.run.trained_steps == 70
    test = (new / "data/test").rename(tmp_path / "elsewhere")
    centerloss.train(new / "data", new / "run", test=test, resume=True, steps=75)
    assert history(new / "run")["accuracy"][-1][0] == 75


def test_an_existing_run_is_protected(run_copy, data, photos, tmp_path):
    before = (run_copy / "model.caffemodel").read_bytes()
    other = centerloss.convert(photos / "new", tmp_path / "other")["all"]
    for source, options, message in (
        (data, {}, "--resume or --overwrite"),
        (data, {"resume": True, "alpha": 0.1}, "alpha 0.5, not 0.1"),
        (data, {"resume": True, "steps": 5}, "already at step 60"),
        (other, {"resume": True}, "other data"),
        (data, {"overwrite": True, "weights": "missing.caffemodel"}, "do not exist"),
    ):
        with pytest.raises(Error, match=message):
            centerloss.train(source, run_copy, **options)
    centerloss.train(data, run_copy, resume=True, **TINY)
    assert (run_copy / "model.caffemodel").read_bytes() == before


def test_resuming_is_refused_if_only_two_labels_changed(tmp_path):
    source, run = write_folders(tmp_path / "in", range(2), range(4)), tmp_path / "run"
    centerloss.convert(source, tmp_path / "data")
    centerloss.train(tmp_path / "data", run, **TINY | {"steps": 2})
    (source / "c0/c0_0000.png").rename(source / "c1/moved.png")
    (source / "c1/c1_0000.png").rename(source / "c0/moved.png")
    centerloss.convert(source, tmp_path / "data", overwrite=True)
    with pytest.raises(Error, match="other data"):
        centerloss.train(tmp_path / "data", run, resume=True, steps=4)


def test_overwriting_keeps_the_old_model_until_the_new_one_is_whole(run_copy, data):
    (run_copy / "notes.txt").write_text("mine")
    (run_copy / "snapshots/model_iter_900.solverstate").write_text("by caffe train")
    before, settings = files(run_copy), TINY | {"overwrite": True, "steps": 10}
    for more, message in ({"rate": 1e9}, "diverged"), ({"batch_size": 10**8}, "memory"):
        with pytest.raises(ValueError, match=message):
            centerloss.train(data, run_copy, **settings | more)
        assert files(run_copy) == before
    with stopped_at(4):
        centerloss.train(data, run_copy, **settings)
    assert before.items() <= files(run_copy).items()

    model = centerloss.train(data, run_copy, resume=True)
    assert model.run.trained_steps == 10 and list(model.run.solver_states()) == [4, 10]
    assert (run_copy / "notes.txt").read_text() == "mine"
    assert not (run_copy / "replacement").exists()
    assert "replacement" not in (run_copy / "solver.prototxt").read_text()


@pytest.mark.parametrize("renames", [0, 1, 6, 12])
@pytest.mark.parametrize("then", ["resume", "open"])
def test_a_kill_while_the_new_run_moves_in_never_hides_it(
    run_copy, data, monkeypatch, renames, then
):
    left, move = iter(range(renames)), centerloss.files._replace

    def dying(source, target):
        if (run_copy / ".centerloss-ready").exists() and next(left, None) is None:
            raise SystemExit
        move(source, target)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(centerloss.files, "_replace", dying)
        centerloss.train(data, run_copy, overwrite=True, **TINY | {"steps": 2})
    if then == "resume":
        centerloss.train(data, run_copy, resume=True)
    run = Model(run_copy).run
    assert (run.recipe.steps, run.trained_steps, *run.solver_states()) == (2, 2, 2)


def test_bfloat16_through_the_command_is_near_float32(data, trained, tmp_path):
    result = run_cli("train", data, tmp_path / "run", "--precision=bf16", *flags(TINY))
    assert "precision: BFLOAT16" in (tmp_path / "run/solver.prototxt").read_text()
    ours, exact = (history(run)["softmax_loss"] for run in (tmp_path / "run", trained))
    # Each rounding is by up to 2^-8, and the runs drift apart after a few steps.
    np.testing.assert_allclose(ours[:3], exact[:3], rtol=0.02)
    assert history(tmp_path / "run")["accuracy"][-1][1] > 0.9
    if "float32 is used" in result.stderr:
        pytest.skip("this device has no bfloat16 instructions")
    assert ours[0] != exact[0]


def test_caffe_train_and_centerloss_train_shut_each_other_out(run_copy, data):
    centerloss.train(data, run_copy, resume=True)  # Its files now name the copy.
    solver = caffe.get_solver(run_copy / "solver.prototxt")
    with Run.open(run_copy).folder, pytest.raises(caffe.Error, match="Another process"):
        solver.step(1)

    def train_meanwhile():
        with pytest.raises(Error, match="another process"):
            centerloss.train(data, run_copy, resume=True, steps=70)

    solver.add_callback(train_meanwhile, lambda: None)
    solver.step(1)
    assert solver.iter == 1


def test_a_batch_that_cannot_fit_leaves_no_run(data, tmp_path):
    with pytest.raises(ValueError, match=r"GB"):
        centerloss.train(data, tmp_path / "run", **TINY | {"batch_size": 10**8})
    assert not list(tmp_path.iterdir())


def test_the_callers_log_is_left_as_it_was(data, tmp_path):
    script = f"""if True:
        import caffe, centerloss
        caffe.log_to_file({str(tmp_path / "mine.log")!r})
        centerloss.train({str(data)!r}, {str(tmp_path / "run")!r}, steps=1, width=2)
        caffe.log("after")"""
    subprocess.run([sys.executable, "-c", script], check=True)
    (line,) = (tmp_path / "mine.log").read_text().splitlines()
    assert line.endswith("after")


@pytest.mark.parametrize(
    ("by", "metric"), [("images", "accuracy"), ("classes", "rank-1")]
)
def test_the_best_model_is_chosen_on_val(data, tmp_path, by, metric):
    run = tmp_path / "run"
    options = TINY | {"hold_out": 0.3, "hold_out_by": by, "rate": 0.002, "steps": 20}
    with stopped_at(11):
        centerloss.train(data / "train", run, **options)
    model = centerloss.train(data / "train", run, resume=True)
    curve = history(run)[f"val_{metric}"]
    assert len(curve) == 10 and len({value for _, value in curve}) > 1
    step, value = max(curve, key=lambda point: point[::-1])
    assert (model.run.best["step"], model.run.best["value"]) == (step, value)
    best = Model(run, weights=run / "best.caffemodel")
    (found,) = centerloss.evaluate(best, run / "data/val").values()
    assert value == (found["rank1"] if by == "classes" else found["softmax"]["top1"])
    assert not model.run.seen().holds(Dataset.open(run / "data/val").hashes).any()


def test_a_callback_sees_each_check_and_can_stop_the_run(data, trained, tmp_path):
    calls = {}

    def callback(step, figures, model):
        calls[step] = figures, model
        return step == 21

    run = tmp_path / "run"
    model = centerloss.train(data, run, callback=callback, check_every=7, **TINY)
    assert list(calls) == [7, 14, 21] and model.run.trained_steps == 21
    assert calls[21][0] == {name: rows[-1][1] for name, rows in history(run).items()}
    early, _, last = (kept.embed(data / "test") for _, kept in calls.values())
    np.testing.assert_equal(last, model.embed(data / "test"))
    assert not np.allclose(early, last)
    resumed = centerloss.train(data, run, resume=True)
    np.testing.assert_equal(weights(resumed), weights(Model(trained)))


def test_patience_ends_a_run_and_resuming_leaves_it_ended(data, tmp_path):
    run, options = tmp_path / "run", TINY | {"steps": 1000, "check_every": 5}
    run_cli("train", data, run, "--val", data / "test", "--patience=3", *flags(options))
    steps, values = np.transpose(history(run)["val_accuracy"])
    assert steps[-1] == steps[values.argmax()] + 15 < 1000
    assert centerloss.train(data, run, resume=True).run.trained_steps == steps[-1]
    longer = centerloss.train(data, run, resume=True, patience=5)
    assert longer.run.trained_steps >= steps[-1] + 10
    with pytest.raises(Error, match="--val or --hold-out"):
        centerloss.train(data, tmp_path / "other", patience=3, **TINY)
    assert not (tmp_path / "other").exists()


def test_nothing_is_chosen_by_test_or_by_trained_images(
    trained, data, tmp_path, caplog
):
    assert Run.open(trained).best is None and not (trained / "best.caffemodel").exists()
    options = TINY | {"steps": 2, "val": data / "train"}
    assert centerloss.train(data, tmp_path / "run", **options).run.best is None
    assert "were trained on" in caplog.text


def test_tensorboard_gets_the_curves(data, tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    centerloss.train(data, tmp_path / "run", tensorboard=True, **TINY | {"steps": 5})
    (file,) = (tmp_path / "run/tensorboard").iterdir()
    content, found = file.read_bytes(), {}
    while content:  # Each record is a length, a checksum, an event and a checksum.
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = event_pb2.Event.FromString(content[12:end]), content[end + 4 :]
        for value in event.summary.value:
            found.setdefault(value.tag, []).append([event.step, value.simple_value])
    for name, rows in history(tmp_path / "run").items():
        np.testing.assert_allclose(found[name], rows, rtol=1e-6)


def test_divergence_gets_advice(data, tmp_path):
    with pytest.raises(Error, match=r"diverged at step \d+.*--rate"):
        centerloss.train(data, tmp_path / "run", **TINY, rate=1e6)
    assert not (tmp_path / "run/model.caffemodel").exists()


def test_a_run_that_learned_nothing_says_so(data, tmp_path, caplog):
    settings = TINY | {"steps": np.int64(300), "batch_size": 4, "rate": 1e-9}
    centerloss.train(data, tmp_path / "run", **settings)
    assert "learned little" in caplog.text


def test_a_backbone_of_ones_own(data, tmp_path):
    model = centerloss.train(data, tmp_path / "run", backbone=with_dropout, steps=30)
    with pytest.raises(Error, match="another backbone function"):
        centerloss.train(data, tmp_path / "run", backbone=lambda _, x: x, resume=True)
    features = Model(tmp_path / "run").embed(data / "test")
    assert features.shape == (56, 9) and np.abs(features).max() <= 1
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.9


def test_the_joint_head_on_a_users_netspec():
    spec = caffe.NetSpec()
    spec.x, spec.y = L.Input(shape=[{"dim": [2, 3]}, {"dim": [2]}], ntop=2)
    centerloss.add_joint_head(spec, spec.x, spec.y, 4, loss_weight=0.25, init="zero")
    layer = spec.to_proto().layer[-1]
    assert list(layer.loss_weight) == [0.25]
    assert not layer.center_loss_param.HasField("loss_weight")
    net = loading.make_net(spec.to_proto())
    losses = net.forward(x=np.full((2, 3), 2, "f4"), y=np.array([0, 3], "f4"))
    assert losses["center_loss"] == pytest.approx(6)
    assert losses["softmax_loss"] == pytest.approx(np.log(4))


@pytest.mark.parametrize(("classes", "kind"), [(1000, "BINARYPROTO"), (10**6, "HDF5")])
def test_the_builder_chooses_hdf5_by_size(tmp_path, classes, kind):
    names = [str(i) for i in range(classes)]
    data = centerloss.Dataset(
        tmp_path, names, [1] * classes, ImageFormat(1, 8, 8), [0], 1, {}
    )
    solver = centerloss.build_prototxts(
        centerloss.Recipe(feature_width=512), data
    ).solver
    assert solver.snapshot_format == getattr(solver, kind)
    assert solver.HasField("solver_mode")


def test_a_run_in_hdf5_resumes_and_loads(data, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "BINARYPROTO_VALUES", 0)
    monkeypatch.setattr(builder, "_HDF5_SNAPSHOT_VALUES", 0)
    centerloss.train(data, tmp_path / "run", **TINY)
    model = centerloss.train(data, tmp_path / "run", resume=True, steps=65)
    assert model.run.model.read_bytes()[1:4] == b"HDF"
    assert centerloss.evaluate(model, data)["trained"]["nearest_center"]["top1"] > 0.9


def test_gpu_without_one_is_a_clear_error(data, tmp_path):
    if caffe.gpu_count():
        pytest.skip("this machine has a GPU")
    result = run_cli("train", data, tmp_path / "run", "--gpu", status=1)
    assert "GPU" in result.stderr and not (tmp_path / "run").exists()


def test_help_loads_nothing_heavy():
    code = "import sys, centerloss.cli; print({'caffe', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
